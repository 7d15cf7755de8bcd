"""GEMMs for JAX that work under `jax.jit` and `jax.grad`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from cutlass_numba.autodiff import Outline, Recipe, backward, launch, saving
from cutlass_numba.autodiff.recipe import FIRST_ARGUMENT, Values
from cutlass_numba.autodiff.rows import scattered_rows
from cutlass_numba.device.api import split_keywords
from cutlass_numba.device.problem.arguments import Arguments
from cutlass_numba.dtypes import SUB_BYTE, DType, as_dtype, is_complex
from cutlass_numba.errors import ConfigError, DTypeError
from cutlass_numba.fusion.capture import Rebinder
from cutlass_numba.fusion.pullback import is_inexact
from cutlass_numba.fusion.views import Shape
from cutlass_numba.runtime import Array, Options, Packed, Paired, as_array, current_options, is_array, options
from cutlass_numba.runtime.arrays.array import contiguous_strides, outlining
from cutlass_numba.runtime.backends.offline import placeholder

__all__ = ["gemm"]


def _value(x: Any) -> Any:
    """An array of any kind, or its description, as JAX's own."""
    x = x.source if type(x) is Array else x
    if isinstance(x, Packed):
        return replace(x, data=_value(x.data))
    return jnp.asarray(x) if is_array(x) else x


def _described(buffer: Any, like: Array, stream: int | None) -> Array:
    """XLA's buffer, which is dense and row-major."""
    if stream is None:
        raw = np.asarray(buffer)
        return replace(like, pointer=raw.ctypes.data, owner=raw, source=buffer)
    array = as_array(_Bytes(buffer))
    return replace(array, shape=like.shape, strides=like.strides, dtype=like.dtype, writable=True, stream=None)


class _Bytes:
    """The array interface cannot name bfloat16 or fp8, so the buffer is shown through DLPack."""

    def __init__(self, buffer: Any) -> None:
        self.buffer, self.shape = buffer, buffer.shape

    def __dlpack__(self, **options: Any) -> Any:
        return self.buffer.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self.buffer.__dlpack_device__()


def _dense(shape: Shape, dtype: DType) -> Array:
    return placeholder(shape, contiguous_strides(shape), dtype, "array", 0)


class _Call:
    """A recipe and its values, but for the arrays."""

    def __init__(self, recipe: Recipe, values: Values, in_force: Options) -> None:
        self.recipe, self.in_force, self.results = recipe, in_force, recipe.results(values)
        self.positions = [i for i, x in enumerate(values) if is_array(x)]
        self.blanked = values
        self.likes = [_dense(x.shape, x.dtype) for x in self.arrays(values)]
        self.blanked = self.values(self.likes)  # a tracer must not be kept

    def arrays(self, values: Values) -> list[Any]:
        return [values[i].data if isinstance(values[i], Packed) else values[i] for i in self.positions]

    def values(self, arrays: Sequence[Any]) -> list[Any]:
        values = list(self.blanked)
        for i, x in zip(self.positions, arrays, strict=True):
            values[i] = replace(values[i], data=x) if isinstance(values[i], Packed) else x
        return values

    def on_buffers(self, context: Any, written: list[Any], *buffers: Any) -> None:
        stream = None if written[0].__dlpack_device__()[0] == 1 else int(context.stream)
        arrays = [_described(buffer, like, stream) for buffer, like in zip(buffers, self.likes, strict=True)]
        out = [_described(buffer, _dense(*x), stream) for buffer, x in zip(written, self.results, strict=True)]
        with options(**self.in_force._asdict()):  # XLA calls from a thread of its own
            launch(self.recipe, self.values(arrays), out=tuple(out), stream=stream)

    def __call__(self, *arrays: Any) -> tuple:
        # Unless JAX has been asked for 64 bits, such an output is written as pairs of words, and the low one is kept.
        types = [jax.dtypes.canonicalize_dtype(x.dtype) for x in self.results]
        for result, dtype in zip(self.results, types, strict=True):
            if result.dtype in SUB_BYTE or (is_inexact(result.dtype) and dtype != result.dtype):
                raise DTypeError(
                    f"JAX cannot hold a result of {result.dtype}; choose another out_dtype, or enable jax_enable_x64"
                )
        is_cut = [dtype != x.dtype for x, dtype in zip(self.results, types, strict=True)]
        shapes = [
            jax.ShapeDtypeStruct((*x.shape, *[2] * cut), dtype)
            for x, dtype, cut in zip(self.results, types, is_cut, strict=True)
        ]
        made = buffer_callback(self.on_buffers, shapes, vmap_method="sequential")(*arrays)
        return tuple([x[..., 0] if cut else x for x, cut in zip(made, is_cut, strict=True)])


def _conjugated(x: Any) -> Any:
    """JAX's gradient of a complex number is the conjugate of PyTorch's."""
    return x.conj() if x is not None and is_complex(as_dtype(x.dtype)) else x


class _Jax:
    """An `autodiff.Library`, which keeps to the options under which the first call was traced."""

    def __init__(self, in_force: Options) -> None:
        self.in_force = in_force

    def run(self, recipe: Recipe, values: Values) -> Sequence[jax.Array]:
        call = _Call(recipe, values, self.in_force)

        def forward(*primals: Any) -> tuple:
            arrays = [x.value for x in primals]
            perturbed = [i for i, x in zip(call.positions, primals, strict=True) if x.perturbed]
            needs = tuple([i in perturbed and is_inexact(self.dtype(x)) for i, x in enumerate(call.values(arrays))])
            extended, saved = saving(recipe, needs)
            made = self.run(extended, call.values(arrays))
            results = (*made[: saved.start], *made[saved.stop :])
            return results, (arrays, {i: made[i] for i in saved}, _Static(needs))

        def reverse(kept: tuple, seeds: tuple) -> tuple:
            arrays, saved, needs = kept
            extended, span = saving(recipe, needs.value)
            given = [None if type(x) is SymbolicZero or x.dtype == jax.dtypes.float0 else _conjugated(x) for x in seeds]
            given[span.start : span.start] = [None] * len(span)
            found = backward(self, extended, call.values(arrays), saved, given, needs.value)
            return tuple([_conjugated(found[i]) for i in call.positions])

        function = jax.custom_vjp(lambda *arrays: call(*arrays))
        function.defvjp(forward, reverse, symbolic_zeros=True)
        return function(*call.arrays(values))

    def dtype(self, x: Any) -> DType:
        return as_dtype(x.dtype)

    def astype(self, x: jax.Array, dtype: DType) -> jax.Array:
        return (x if is_complex(dtype) else x.real).astype(dtype)

    def sum(self, x: jax.Array, axes: tuple[int, ...], dtype: DType) -> jax.Array:
        return x.sum(axes, dtype=np.float32 if x.dtype.itemsize < 4 else None)

    def broadcast_to(self, x: jax.Array, shape: Shape) -> jax.Array:
        return jnp.broadcast_to(x, shape)

    def permuted(self, x: jax.Array, order: Sequence[int]) -> jax.Array:
        return x.transpose(order)

    def concatenate(self, parts: Sequence[jax.Array], axis: int) -> jax.Array:
        return jnp.concatenate(parts, axis)

    def zeros(self, shape: Shape, like: jax.Array) -> jax.Array:
        return jnp.zeros(shape, like.dtype)

    def arange(self, count: int, like: jax.Array) -> jax.Array:
        return jnp.arange(count)

    def strided(self, flat: jax.Array, offset: int, shape: Shape, strides: Shape) -> jax.Array:
        indices = jnp.indices(shape, sparse=True)
        return flat[offset + sum([index * stride for index, stride in zip(indices, strides, strict=True)])]

    def take(self, matrix: jax.Array, index: jax.Array) -> jax.Array:
        return matrix.at[index].get(mode="fill", fill_value=0)

    def scatter_add(self, values: jax.Array, places: jax.Array, count: int) -> jax.Array:
        return self.zeros((count, *values.shape[places.ndim :]), values).at[places].add(values)

    def sum_rows(self, matrix: jax.Array, places: jax.Array, count: int) -> jax.Array:
        return scattered_rows(self, matrix, places, count)

    def is_column_major(self, x: jax.Array) -> bool:
        return False


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Passes through JAX's transforms as it is."""

    value: Any


def gemm(a: Any, b: Any, c: Any = None, **kw: Any) -> Any:
    """`cn.gemm` for JAX arrays, also under `jax.jit`, where fused functions may capture traced arrays.

    XLA hands over its own buffers and stream. `jax.grad` reaches all that PyTorch's gradients do.
    """
    if kw.get("out") is not None or kw.get("stream") is not None:
        raise ConfigError("JAX owns its arrays and its stream, so gemm takes neither out nor stream; use its result")
    if type(b) is Paired:
        raise ConfigError("a Paired cannot be traced by JAX; call cn.gemm, or pass one matrix and split the product")
    a, b, c, kw = Rebinder(_value)((a, b, c, kw))
    every, settings, fusions = split_keywords("gemm", kw)
    with outlining():
        arguments = Arguments(a, b, c, every["alpha"], every["beta"], None, settings, fusions)
    if arguments.selections:
        raise ConfigError("Rows cannot be traced by JAX; call cn.gemm, or pass array[index]")
    if arguments.scalings:
        raise ConfigError("a Quantized cannot be traced by JAX; call cn.gemm, or pass its .dequantize()")
    arguments.warn_if_rounded()
    operands, captured = (
        list(map(_value, arguments.inputs[:FIRST_ARGUMENT])),
        list(map(_value, arguments.traces.captured)),
    )
    return Outline(arguments, settings).run(_Jax(current_options()), operands, captured)
