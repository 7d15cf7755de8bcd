"""A layer of 128 experts, forward and backward in bfloat16, beside `torch._grouped_mm`, which needs a Hopper GPU."""

from functools import partial

import torch
from steps import DEVICE, PLACE, SHRINK, compiled, main, verify
from torch.nn import functional

import cutlass_numba as cn
from cutlass_numba.torch import grouped_gemm

INNER, EXPERTS, TOP = (768, 128, 8) if DEVICE == "cuda" else (16, 4, 2)


class Routing:
    """Each token goes to `top` experts, at random. The copies of the tokens are sorted by expert."""

    def __init__(self, tokens, experts, top):
        weights, chosen = torch.rand(tokens, experts, device=DEVICE).topk(top)
        order = chosen.flatten().argsort(stable=True)
        self.ends = chosen.flatten().bincount(minlength=experts).cumsum(0).int()
        self.rows, self.back, self.weights = order // top, order.argsort(), weights.to(**PLACE)

    def combined(self, y):
        return (y[self.back].unflatten(0, self.weights.shape) * self.weights[..., None]).sum(1)


def swiglu(gate, value):
    return functional.silu(gate) * value


def of_halves(y):
    return swiglu(*y.chunk(2, -1))


def one_by_one(routing, x, up, down):
    parts = x[routing.rows].tensor_split(routing.ends[:-1].tolist())
    return routing.combined(torch.cat([of_halves(part @ u) @ d for part, u, d in zip(parts, up, down, strict=True)]))


def theirs(routing, x, up, down):
    hidden = of_halves(torch._grouped_mm(x[routing.rows], up, routing.ends))
    return routing.combined(torch._grouped_mm(hidden, down, routing.ends))


def ours(routing, x, up, down):
    hidden = grouped_gemm(cn.Rows(x, routing.rows), up, offsets=routing.ends, epilogue=of_halves)
    return routing.combined(grouped_gemm(hidden, down, offsets=routing.ends))


def ours_paired(routing, x, gate, value, down):
    hidden = grouped_gemm(cn.Rows(x, routing.rows), cn.Paired(gate, value), offsets=routing.ends, epilogue=swiglu)
    return routing.combined(grouped_gemm(hidden, down, offsets=routing.ends))


def leaves(tensors):
    return [x.detach().contiguous().requires_grad_() for x in tensors]


def apart(x, up, down):
    return x, *up.chunk(2, -1), down


LAYERS = {
    "_grouped_mm, by inductor": compiled(theirs),
    "_grouped_mm, eager": theirs,
    "ours, by inductor": compiled(ours),
    "ours, eager": ours,
    "ours with Paired, by inductor": compiled(ours_paired),
}


def layer(tokens, width=2048 // SHRINK, inner=INNER, experts=EXPERTS, top=TOP):
    def both_ways(function, inputs):
        y = function(routing, *inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, seed.to(y.dtype))

    routing, (x, seed) = Routing(tokens, experts, top), torch.randn(2, tokens, width, **PLACE)
    up = torch.randn(experts, width, 2 * inner, **PLACE) / width**0.5
    down = torch.randn(experts, inner, width, **PLACE) / inner**0.5
    y, *gradients = both_ways(one_by_one, leaves([x.float(), up.float(), down.float()]))
    steps = {}
    for name, function in LAYERS.items():
        arranged = apart if "Paired" in name else lambda *tensors: tensors
        steps[name] = partial(both_ways, function, leaves(arranged(x, up, down)))
        verify(name, steps[name], (y, *arranged(*gradients)), tolerance=2**-6)  # PyTorch sums rows in bfloat16
    return f"{experts} experts, top {top}, both ways, {tokens}x{width}x{inner}", steps


JOBS = {"layer": layer}

if __name__ == "__main__":
    main(__doc__, JOBS)
