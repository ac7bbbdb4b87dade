"""Taking biases off linears while splits are chosen, so that none is added once for each rank."""

from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.graph import Op, Region, Value


def detach_biases(body: Region) -> Region:
    def detach(b: Builder, op: Op) -> Value | None:
        if op.kind != "linear" or op.args[2] is None:
            return None
        x, weight, bias = op.args
        product = b("linear", x, weight, None, **op.kwargs)
        product.name = op.result.name
        return b("add", product, bias)

    return rewrite(body, detach)


def attach_biases(body: Region) -> Region:
    """Put a bias back where no reduction has come between it and its linear."""
    users = body.users()
    sole = {
        op.result for op in body.ops if op.kind == "add" and len(users.get(op.args[0], ())) == 1
    }

    def attach(b: Builder, op: Op) -> Value | None:
        if op.kind != "add" or op.result not in sole:
            return None
        product, bias = op.args
        linear = b.made_by(product, "linear")
        if linear is None or linear.args[2] is not None or not b.made_by(bias, "weight"):
            return None
        if bias.shape != product.shape[-1:] or product.type != op.result.type:
            return None
        fused = b("linear", *linear.args[:2], bias, **linear.kwargs)
        fused.type = op.result.type
        return fused

    return prune(rewrite(body, attach))
