"""NumPy's functions, other than its ufuncs, on traced values."""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cutlass_numba.dtypes import as_dtype, is_complex, is_float
from cutlass_numba.errors import ShapeError
from cutlass_numba.fusion import graph, traced
from cutlass_numba.fusion.traced import NUMPY_FUNCTIONS, Traced, apply, astype, reduce, reshape, transpose
from cutlass_numba.fusion.views import NotAView
from cutlass_numba.numeric import widened


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def where(condition: Any, *choices: Any) -> Traced:
    if len(choices) != 2:
        raise NotAView("np.where can be fused only with three arguments")
    return apply("where", condition, *choices)


def rounded(x: Any, decimals: int = 0) -> Any:
    if not is_float(x.dtype) and decimals >= 0:
        return x
    scale = 10.0 ** abs(decimals)
    return np.rint(x) if not decimals else np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


def nan_to_num(x: Traced, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not is_float(x.dtype):
        return x
    largest = float(np.finfo(widened(x.dtype)).max)
    finite = where(x == np.inf, largest if posinf is None else posinf, x)
    return where(x != x, nan, where(x == -np.inf, -largest if neginf is None else neginf, finite))


def full_like(x: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    filling = graph.cast("astype", traced.operand(fill_value), widened(x.dtype) if dtype is None else as_dtype(dtype))
    return Traced(graph.Node("convert", x.shape, filling.dtype, x.node.depends, (filling,), filling.dtype))


def swapaxes(x: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return transpose(x, order)


def expand_dims(x: Traced, axis: Any) -> Traced:
    count = x.ndim + np.size(axis)
    new, old = normalize_axis_tuple(axis, count), iter(x.shape)
    return reshape(x, [1 if i in new else next(old) for i in range(count)])


def squeeze(x: Traced, axis: Any = None) -> Traced:
    dropped = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in dropped])


def flip(x: Traced, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


def split(x: Traced, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    position, cuts = normalize_axis_index(axis, x.ndim), indices_or_sections
    if not np.iterable(cuts):
        if x.shape[position] % cuts:
            raise ShapeError(f"an axis of {x.shape[position]} does not split into {cuts} equal parts")
        cuts = [i * x.shape[position] // cuts for i in range(1, cuts)]
    return [x[(*[slice(None)] * position, slice(*ends))] for ends in itertools.pairwise((0, *cuts, None))]


def _summing(name: str, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    return reduce(name, x, axis, keepdims, dtype)


def _choosing(name: str, x: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return reduce(name, x, axis, keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None or not x.node.depends:
        raise NotAView("np.linalg.norm can be fused only without ord")
    return np.sqrt(reduce("sum", x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x, axis, keepdims))


NUMPY_FUNCTIONS.update(
    {name: functools.partial(_summing, name) for name in ("sum", "prod", "mean")}
    | {
        name: functools.partial(_choosing, name)
        for name in ("max", "min", "argmax", "argmin", "any", "all", "logsumexp")
    }
    | {name: functools.partial(apply, name) for name in ("real", "imag", "angle", "conjugate")},
    amax=functools.partial(_choosing, "max"),
    amin=functools.partial(_choosing, "min"),
    count_nonzero=lambda x, axis=None, keepdims=False: reduce("sum", x != 0, axis, keepdims),
    norm=norm,
    conj=functools.partial(apply, "conjugate"),
    clip=clip,
    where=where,
    round=rounded,
    around=rounded,
    nan_to_num=nan_to_num,
    float_power=lambda x, y: apply("power", astype(x, np.float64), y),
    divmod=lambda x, y: (apply("floor_divide", x, y), apply("remainder", x, y)),
    astype=astype,
    copy=lambda x: Traced(x.node),
    full_like=full_like,
    zeros_like=lambda x, dtype=None: full_like(x, 0, dtype),
    ones_like=lambda x, dtype=None: full_like(x, 1, dtype),
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    T=transpose,
    mT=lambda x: swapaxes(x, -1, -2),
    transpose=transpose,
    swapaxes=swapaxes,
    reshape=reshape,
    ravel=lambda x: reshape(x, -1),
    flatten=lambda x: reshape(x, -1),
    expand_dims=expand_dims,
    squeeze=squeeze,
    flip=flip,
    repeat=traced.repeat,
    broadcast_to=traced.broadcast_to,
    split=split,
    array_split=split,
    hsplit=lambda x, cuts: split(x, cuts, min(1, x.ndim - 1)),
)
