"""The parameters and buffers of a constructed module."""

from dataclasses import dataclass, field

import torch
from torch import nn

from shardwright.compiler.models.tape import View, is_meta
from shardwright.ir.diagnostics import UserError


@dataclass
class NamedTensor:
    """A parameter or a buffer. `name` is its first name; tied tensors have `aliases` too."""

    name: str
    tensor: torch.Tensor
    is_buffer: bool
    persistent: bool
    aliases: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]


def register_tensor_attributes(module: nn.Module) -> None:
    """Makes each plain tensor attribute a buffer that is not saved, so that it has a name."""
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            # One that needs a gradient is derived from parameters, as in weight normalisation.
            if isinstance(value, torch.Tensor) and not value.requires_grad:
                delattr(owner, name)
                owner.register_buffer(name, value, persistent=False)


def list_tensors(module: nn.Module) -> list[NamedTensor]:
    found: dict[int, NamedTensor] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter):
            raise UserError(
                f"`{name}` has no shape until the model first runs",
                key="model",
                help="replace the lazy module by one that is given its sizes",
            )
        found.setdefault(id(parameter), NamedTensor(name, parameter, False, True))
        found[id(parameter)].aliases.append(name)
    _refuse_shared_memory(list(found.values()))
    for name, buffer in module.named_buffers(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        persistent = attribute not in module.get_submodule(path)._non_persistent_buffers_set
        found.setdefault(id(buffer), NamedTensor(name, buffer, True, persistent))
        found[id(buffer)].aliases.append(name)
    for named in found.values():
        named.aliases.remove(named.name)
    return list(found.values())


def move_to_meta(module: nn.Module, tensors: list[NamedTensor]) -> None:
    """Leaves each tensor contiguous and on the meta device, with parameters in fp32."""
    for named in tensors:
        old = named.tensor
        dtype = torch.float32 if old.is_floating_point() and not named.is_buffer else old.dtype
        new = torch.empty(old.shape, dtype=dtype, device="meta")
        if is_meta(old) and not named.is_buffer:
            old.data = new  # The module may also hold it in a list or a closure.
            continue
        named.tensor = new if named.is_buffer else nn.Parameter(new, old.requires_grad)
        for name in named.names:
            path, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(path), attribute, named.tensor)


def _refuse_shared_memory(parameters: list[NamedTensor]) -> None:
    owners: dict[tuple[torch.UntypedStorage, int], str] = {}
    for named in parameters:
        view = View.of(named.tensor)
        owner = owners.setdefault((view.storage, view.offset), named.name)
        if view.numel and owner != named.name:
            raise UserError(
                f"`{owner}` and `{named.name}` are two parameters in the same memory",
                key="model",
                help="to tie them, assign the parameter itself: `a.weight = b.weight`; "
                "to start them equal, use `clone()`",
            )
