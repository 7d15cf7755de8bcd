"""Unchanged models under torch.compile, by our back end and by inductor, in bfloat16."""

import copy
from functools import partial

import torch
from steps import DEVICE, SHRINK, both_ways, compiled, forward, main, verify
from torch import nn
from torch.nn import functional

from cutlass_numba.torch import linear


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def activated(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU())


def mlp(width, hidden):
    return activated(width, hidden).append(nn.Linear(hidden, width))


def job(title, build, direction, tokens, *, width, hidden):
    width, hidden = width // SHRINK, hidden // SHRINK
    with torch.device(DEVICE):
        eager = build(width, hidden).bfloat16()
        x, seed = torch.randn(2, tokens, width).bfloat16()
    models = {"inductor": compiled(eager), "eager PyTorch": eager}
    models["our back end"] = compiled(eager, backend="cutlass_numba")
    if build is activated:
        models["our `linear`, by inductor"] = compiled(
            lambda x: linear(x, eager[0].weight, eager[0].bias, epilogue=functional.gelu)
        )
    want = direction(copy.deepcopy(eager).double(), x.double().requires_grad_(), seed.double())
    steps = {name: partial(direction, model, x.clone().requires_grad_(), seed) for name, model in models.items()}
    for name, step in steps.items():
        verify(name, step, want)
    return f"{title}, {tokens}x{width}x{hidden}", steps


JOBS = {
    "linear": partial(job, "linear with GELU, forward", activated, forward, width=768, hidden=3072),
    "mlp": partial(job, "GELU MLP, both ways", mlp, both_ways, width=768, hidden=3072),
    "llama": partial(job, "Llama 3 8B's MLP, both ways", Gated, both_ways, width=4096, hidden=14336),
}

if __name__ == "__main__":
    main(__doc__, JOBS)
