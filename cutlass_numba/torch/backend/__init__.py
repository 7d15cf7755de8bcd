"""`torch.compile(model, backend="cutlass_numba")`: inductor, with one more pass over its forward and backward graphs.

For each `product`, the pass grows the `region` of element-wise work that follows it, and makes a `cut` between our
kernel and inductor's. If the `policy` expects a gain, `steps` states that work as a formula, and `rewrite` puts our
operator in its place, and in that of any `twin`. `nodes` and `frame` say what a graph's nodes do, and where
their elements lie in the product.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch

from cutlass_numba.errors import ConfigError

NAME = "cutlass_numba"
FUSE_ALL = f"{NAME}.fuse_all"
_HOOK = "post_grad_custom_pre_pass"


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are inductor's, and hold for this graph alone."""
    from cutlass_numba.torch.backend.fuser import Fuser  # it imports inductor, which takes seconds

    theirs = {"fallback_random": True, **(options or {})}  # inductor's own generator gives other numbers than eager's
    fuses_all = theirs.pop(FUSE_ALL, False)
    if type(fuses_all) is not bool:
        raise ConfigError(f"the option {FUSE_ALL!r} is {fuses_all!r}, but must be True or False")
    if unknown := [name for name in theirs if name.startswith(NAME)]:
        raise ConfigError(f"{unknown[0]!r} is not an option; this back end has {FUSE_ALL!r}, and inductor's")
    inductor = torch._TorchCompileInductorWrapper(mode, theirs, None)
    earlier = inductor.config.get(_HOOK, getattr(torch._inductor.config, _HOOK))
    inductor.config[_HOOK] = Fuser(fuses_all, earlier)
    return inductor(graph, inputs)


# PyTorch registers an installed entry point itself, just after it has imported this, and refuses a name twice.
if not entry_points(group="torch_dynamo_backends", name=NAME):
    torch._dynamo.register_backend(compile_graph, NAME)
