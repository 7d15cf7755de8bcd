"""The element-wise functions of `torch` and `torch.nn.functional` on traced values. They are known by name alone."""

import functools
from typing import Any

import numpy as np

from cutlass_numba.errors import CompileError
from cutlass_numba.fusion import library, traced
from cutlass_numba.fusion.operations import OPERATIONS
from cutlass_numba.fusion.traced import ARITHMETIC, OTHER_OPERATORS, TORCH_FUNCTIONS, Traced, apply, astype, reduce
from cutlass_numba.fusion.views import NotAView

_RENAMED = {"div": "divide", "true_divide": "divide", "bitwise_not": "invert", "expit": "sigmoid", "conj": "conjugate"}
_RENAMED |= {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")}
_TYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
_TYPES |= {"bool": "bool", "bfloat16": "bfloat16"}


def _function(name: str, *inputs: Any, inplace: bool = False) -> Traced:
    return apply(name, *inputs)


def _reflected(name: str, x: Any, other: Any) -> Traced:
    return apply(name, other, x)


def _scaled(name: str, x: Any, other: Any, *, alpha: Any = None) -> Traced:
    return apply(name, x, other if alpha is None else other * alpha)


def gelu(x: Any, approximate: str = "none") -> Traced:
    return apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return library.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _elu(x: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return library.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise CompileError("dropout draws random numbers, which cannot be fused; multiply by a captured mask")
    return x


def _reduction(name: str, x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    return reduce(name, x, dim, keepdim, dtype)


def _extreme(name: str, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if hasattr(dim, "shape"):
        return apply(f"{name}imum", x, dim)
    return (
        reduce(name, x, None, False)
        if dim is None
        else tuple(reduce(arg + name, x, dim, keepdim) for arg in ("", "arg"))
    )


def _to(x: Traced, dtype: Any = None, *rest: Any, **options: Any) -> Traced:
    if rest or options or not (isinstance(dtype, np.dtype | Traced) or type(dtype).__name__ == "dtype"):
        raise NotAView(".to can be fused only with a type")
    return astype(x, dtype.dtype if type(dtype) is Traced else dtype)


def _glu(x: Traced, dim: int = -1) -> Any:
    value, gate = library.split(x, 2, dim)
    return value * apply("sigmoid", gate)


TORCH_FUNCTIONS.update(
    {name: functools.partial(_function, name) for name in OPERATIONS}
    | {short: functools.partial(_function, name) for short, name in (ARITHMETIC | OTHER_OPERATORS | _RENAMED).items()}
    | {f"r{short}": functools.partial(_reflected, name) for short, name in (ARITHMETIC | {"div": "divide"}).items()}
    | {name: functools.partial(astype, dtype=dtype) for name, dtype in _TYPES.items()}
    | {name: functools.partial(_reduction, name) for name in ("sum", "mean", "prod", "argmax", "argmin", "logsumexp")}
    | {name: functools.partial(_reduction, name.replace("am", "m")) for name in ("amax", "amin", "any", "all")}
    | {name: functools.partial(_extreme, name) for name in ("max", "min")},
    add=functools.partial(_scaled, "add"),
    sub=functools.partial(_scaled, "subtract"),
    rsqrt=lambda x: 1 / np.sqrt(x),
    round=library.rounded,
    clamp=library.clip,
    clip=library.clip,
    clamp_min=lambda x, min: apply("maximum", x, min),
    clamp_max=lambda x, max: apply("minimum", x, max),
    masked_fill=lambda x, mask, value: library.where(mask, value, x),
    lerp=lambda start, end, weight: start + weight * (end - start),
    addcmul=lambda x, a, b, value=1: x + value * apply("multiply", a, b),
    nan_to_num=lambda x, nan=0.0, posinf=None, neginf=None: library.nan_to_num(x, True, nan, posinf, neginf),
    prelu=lambda x, weight: library.where(x > 0, x, x * weight),
    gelu=gelu,
    glu=_glu,
    elu=_elu,
    softplus=_softplus,
    dropout=_dropout,
    leaky_relu=lambda x, negative_slope=0.01, inplace=False: library.where(x > 0, x, x * negative_slope),
    relu6=lambda x, inplace=False: library.clip(x, 0, 6),
    hardtanh=lambda x, min_val=-1.0, max_val=1.0, inplace=False: library.clip(x, min_val, max_val),
    hardsigmoid=lambda x, inplace=False: library.clip(x + 3, 0, 6) / 6,
    hardswish=lambda x, inplace=False: x * library.clip(x + 3, 0, 6) / 6,
    softsign=lambda x: x / (1 + abs(x)),
    log_sigmoid=lambda x: -np.logaddexp(0, -x),
    mish=lambda x, inplace=False: x * np.tanh(_softplus(x)),
    to=_to,
    type_as=_to,
    contiguous=lambda x: Traced(x.node),
    clone=lambda x: Traced(x.node),
    zeros_like=lambda x, dtype=None: library.full_like(x, 0, dtype),
    ones_like=lambda x, dtype=None: library.full_like(x, 1, dtype),
    full_like=library.full_like,
    t=traced.transpose,
    permute=traced.transpose,
    view=traced.reshape,
    reshape=traced.reshape,
    unsqueeze=lambda x, dim: library.expand_dims(x, dim),
    squeeze=lambda x, dim=None: library.squeeze(x, dim),
    repeat_interleave=lambda x, repeats, dim=None: traced.repeat(x, repeats, dim),
    chunk=lambda x, chunks, dim=0: tuple(library.split(x, chunks, dim)),
)
