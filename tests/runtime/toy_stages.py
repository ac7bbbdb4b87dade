"""A hand-written stages/ for the toy model, which uses the runtime as emitted code does.

The model is an embedding, two gated layers and a head tied to the embedding.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F


def branch(x, w):
    """Under tp: a partial sum. The gradients of `x` and `scale` are partial too."""
    gate, up = F.linear(x * w["scale"] + w["shift"], w["up"]).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, w["down"]) * w["gain"] * w["fixed"]


def summed_loss(x, w, targets):
    logits = F.linear(x, w["table"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def backward(function, x, bucket, trained, grad):
    """Add the weights' gradients to the bucket and return the input's."""
    with torch.enable_grad():
        leaves = {key: bucket.weights[key].detach().requires_grad_() for key in trained}
        x = x.detach().requires_grad_(x.is_floating_point())
        function(x, bucket.weights | leaves).backward(grad)
    for key, leaf in leaves.items():
        bucket.grads[key] += leaf.grad
    return x.grad


class Stage:
    def __init__(self, mesh, model, optimizer):
        self.mesh, self.model, self.optimizer = mesh, model, optimizer
        self.embed = model.bucket("embed")
        self.layers = [bucket for bucket in model.buckets if bucket.name.startswith("layers")]
        pp = mesh["pp"]
        self.first, self.last = pp.index == 0, pp.index == pp.size - 1
        self.link = mesh.link(1 - pp.index) if pp.size > 1 else None

    def step(self, batch):
        buckets, zero = [*self.layers, self.embed], self.embed.zero
        loss = 0 if self.last else None
        for index in range(len(batch)):
            for bucket in buckets:
                if zero == 3 or (zero and index == 0):
                    bucket.start_all_gather()
                    bucket.wait_all_gather()
                if zero >= 2:
                    bucket.take_grads()
            part = self.micro_batch(batch[index], batch.loss_scale)
            loss = loss + part if self.last else None
            for bucket in buckets:
                if zero == 3:
                    bucket.release_weights()
                if zero >= 2 or (zero == 1 and index == len(batch) - 1):
                    bucket.start_reduce_scatter()
                    bucket.wait_reduce_scatter()
                elif index == len(batch) - 1 and self.mesh["dp"].size > 1:
                    bucket.start_all_reduce()
                    bucket.wait_all_reduce()
        self.model.sum_copies("tp")
        self.model.sum_tied(self.embed)
        return self.optimizer.step(loss)

    def micro_batch(self, micro, loss_scale):
        def look_up(ids, w):
            return F.embedding(ids, w["table"])

        def head(x, w):
            return summed_loss(x, w, micro.targets) * loss_scale

        hidden = ((*micro.ids.shape, self.embed.weights["table"].shape[1]), torch.float32)
        x = look_up(micro.ids, self.embed.weights) if self.first else self.exchange([], [hidden])[0]
        inputs = []
        for layer in self.layers:
            inputs.append(x)
            x = x + self.sum(branch(x, layer.weights))

        loss = None
        if self.last:
            loss = head(x, self.embed.weights)
            grad = backward(head, x, self.embed, ["table"], None)
        else:
            self.exchange([x], [])
            [grad] = self.exchange([], [hidden])
        for layer in reversed(self.layers):
            trained = ["scale", "up", "down"]
            grad = grad + self.sum(backward(branch, inputs.pop(), layer, trained, grad))
        if self.first:
            backward(look_up, micro.ids, self.embed, ["table"], grad)
        else:
            self.exchange([grad], [])
        return loss

    def sum(self, tensor):
        if self.mesh["tp"].size > 1:
            dist.all_reduce(tensor, group=self.mesh["tp"].group)
        return tensor

    def exchange(self, send, receive):
        received = self.link.start(send=send, receive=receive)
        self.link.wait()
        return received


STAGES = [Stage, Stage]
