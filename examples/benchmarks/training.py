"""Our `Linear` and `linear_cross_entropy`, forward and backward in bfloat16, beside PyTorch's ways."""

import copy
from functools import partial

import torch
from steps import DEVICE, PLACE, SHRINK, both_ways, compiled, main, verify
from torch import nn
from torch.nn import functional

from cutlass_numba.torch import Linear, linear_cross_entropy


def mlp(tokens, width=768 // SHRINK, hidden=3072 // SHRINK):
    eager = nn.Sequential(nn.Linear(width, hidden, **PLACE), nn.GELU(), nn.Linear(hidden, width, **PLACE))
    up, down = Linear(width, hidden, epilogue=functional.gelu, **PLACE), Linear(hidden, width, **PLACE)
    ours = nn.Sequential(up, nn.Identity(), down)
    ours.load_state_dict(eager.state_dict())
    x, seed = torch.randn(tokens, width, **PLACE, requires_grad=True), torch.randn(tokens, width, **PLACE)
    want = both_ways(copy.deepcopy(eager).double(), x.detach().double().requires_grad_(), seed.double())
    models = {"eager PyTorch": eager, "our Linear": ours, "our Linear, by inductor": compiled(ours)}
    steps = {name: partial(both_ways, model, x, seed) for name, model in models.items()}
    for name, step in steps.items():
        verify(name, step, want)
    return f"GELU MLP, both ways, {tokens}x{width}x{hidden}", steps


def loss(tokens, words=128256 // SHRINK, width=4096 // SHRINK):
    def plain(x, weight, target):
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    def with_gradients(function, x, weight):
        y = function(x, weight, target)
        return y.detach(), *torch.autograd.grad(y, (x, weight))

    inputs = torch.randn(tokens, width, **PLACE), torch.randn(words, width, **PLACE) / width**0.5
    target = torch.randint(words, (tokens,), device=DEVICE)
    want = with_gradients(plain, *[x.float().requires_grad_() for x in inputs])
    functions = {
        "inductor": compiled(plain),
        "linear_cross_entropy": linear_cross_entropy,
        "linear_cross_entropy, by inductor": compiled(linear_cross_entropy),
    }
    steps = {name: partial(with_gradients, f, *[x.requires_grad_() for x in inputs]) for name, f in functions.items()}
    for name, step in steps.items():
        verify(name, step, want)
    return f"The loss, both ways, {tokens}x{words}x{width}", steps


JOBS = {"mlp": mlp, "loss": loss}

if __name__ == "__main__":
    main(__doc__, JOBS)
