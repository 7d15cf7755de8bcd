"""PyTorch tensors. This is the hot path of a training loop, so each attribute is read once."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from cutlass_numba.dtypes import BY_NAME, SUB_BYTE, DType
from cutlass_numba.errors import DTypeError
from cutlass_numba.runtime.arrays.array import (
    ACCESS_ALIGNMENT,
    Array,
    Framework,
    Watch,
    contiguous_strides,
    element_strides,
    element_type,
    is_outlining,
    loaded_class,
    outline,
)


def is_in_forward_mode() -> bool:
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def is_intercepted(objects: Sequence[Any]) -> bool:
    """Whether a mode, a transform or one of these tensors takes over PyTorch's operators, as fake tensors do."""
    torch = sys.modules["torch"]
    core = torch._C
    if core._len_torch_dispatch_stack() or core._are_functorch_transforms_active() or core._is_tracing():
        return True
    if torch._ops._mode_stack_state_for_pre_dispatch.count():
        return True
    for x in objects:
        if isinstance(x, torch.Tensor) and (
            x.is_meta or type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            return True
    return False


class Torch(Framework):
    """Tensors with a lazy conjugate or negative bit are resolved into a copy."""

    name = "torch"
    has_pool = True

    def __init__(self) -> None:
        self._torch: Any = None
        self._guards: Any = None
        self._forward_mode: Any = None
        self._modes: Any = None
        self._ours: dict[Any, DType] = {}
        self._theirs: dict[DType, Any] = {}

    def claims(self, obj: Any) -> bool:
        if not isinstance(obj, loaded_class("torch", "Tensor")):
            return False
        if self._torch is None:
            torch = sys.modules["torch"]
            names = {name: ours for name, ours in BY_NAME.items() if ours not in SUB_BYTE and hasattr(torch, name)}
            self._ours = {getattr(torch, name): ours for name, ours in names.items()}
            self._theirs = {ours: theirs for theirs, ours in self._ours.items()}
            # The public call builds a Stream object, which takes longer than a launch.
            self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
                lambda device: torch.cuda.current_stream(device).cuda_stream
            )
            self._guards = getattr(torch._C._dynamo, "guards", None)
            self.address_of = torch.Tensor.data_ptr  # type: ignore[method-assign]
            self._forward_mode, self._modes = torch.autograd.forward_ad, torch.utils._python_dispatch
            self._torch = torch
        return True

    def records(self, objects: Sequence[Any]) -> bool:
        torch = self._torch
        if torch.is_grad_enabled() and any([isinstance(x, torch.Tensor) and x.requires_grad for x in objects]):
            return True
        return self._forward_mode._current_level >= 0 or is_intercepted(objects)

    def launches_directly(self) -> bool:
        return self._forward_mode._current_level < 0 and not self._modes._is_in_torch_dispatch_mode

    def _outline(self, obj: Any, name: str) -> Array:
        if obj.dtype not in self._ours or obj.is_nested or obj.layout != self._torch.strided:
            raise self._refusal(obj, name)
        is_wrapped = self._torch._C._functorch.is_functorch_wrapped_tensor(obj)
        array = outline(obj, 0 if is_wrapped else obj.untyped_storage()._cdata, self._ours[obj.dtype], self, name)
        array.needs_gradient = obj.requires_grad and self._torch.is_grad_enabled()
        return array

    def describe(self, obj: Any, name: str) -> Array:
        if is_outlining():
            return self._outline(obj, name)
        try:
            pointer, shape, strides, dtype = obj.data_ptr(), tuple(obj.shape), obj.stride(), self._ours[obj.dtype]
        except (RuntimeError, KeyError):
            raise self._refusal(obj, name) from None
        if obj.is_cuda:
            device = obj.get_device()
        elif obj.is_cpu:
            device = None
        else:
            raise self._refusal(obj, name)
        if pointer % ACCESS_ALIGNMENT or not pointer:
            if not pointer and 0 not in shape:
                raise self._refusal(obj, name)
            element_strides(pointer, shape, None, dtype, name)
        array = Array(pointer, shape, strides, dtype, device, obj, True, self, name)
        array.needs_gradient = obj.requires_grad and self._torch.is_grad_enabled()
        if obj.is_neg() or obj.is_conj():
            copy = obj.detach().resolve_conj().resolve_neg()
            writable = all(stride or extent <= 1 for extent, stride in zip(shape, strides, strict=True))
            return replace(
                array, pointer=copy.data_ptr(), strides=copy.stride(), writable=writable, owner=copy, is_copy=True
            )
        return array

    def watch(self, array: Array) -> Watch | None:
        try:  # how PyTorch's own compiled code checks a tensor's class, dispatch keys, type, device, shape and strides
            guards = self._guards.TensorGuards(array.source, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except (AttributeError, TypeError):
            return None
        check, is_recording = guards.check, self._torch.is_grad_enabled
        if array.source.requires_grad:
            return Watch(lambda x: check(x) and not is_recording(), self.address_of)
        return Watch(check, self.address_of)

    def _refusal(self, tensor: Any, name: str) -> DTypeError:
        if tensor.dtype not in self._ours:
            element_type(tensor.dtype, name)
            return DTypeError(f"{name} is a {tensor.dtype} tensor; wrap its bytes in Packed, or convert it")
        if not (tensor.is_cuda or tensor.is_cpu):
            return DTypeError(f"{name} is on the device '{tensor.device}'; move it to 'cuda' or 'cpu'")
        if tensor.is_nested or tensor.layout != self._torch.strided:
            return DTypeError(f"{name} is a sparse or nested tensor ({tensor.layout}); pass a dense one")
        return DTypeError(
            f"{name} is a {type(tensor).__name__} with no memory of its own; pass a plain tensor, and under "
            "torch.compile or torch.func call cutlass_numba.torch.gemm"
        )

    def allocator(self, shape: tuple[int, ...], dtype: DType, like: Array) -> Callable[[], Any]:
        theirs = self._theirs.get(dtype)
        if theirs is None:
            raise DTypeError(f"PyTorch has no {dtype} tensors; choose another type for the result")
        # What PyTorch's own compiled code allocates with. It skips the dispatcher and its parsing of arguments.
        if like.device is not None and (direct := getattr(self._guards, "_empty_strided_cuda", None)):
            return functools.partial(direct, shape, contiguous_strides(shape), theirs)
        return functools.partial(
            self._torch.empty, shape, dtype=theirs, device="cpu" if like.device is None else like.device
        )

    def current_stream(self, array: Array) -> int:
        return self._raw_stream(array.device)

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, device) if stream > 1 else cuda.default_stream(device))

    def mark_written(self, obj: Any) -> None:
        # Autograd then refuses a backward pass that needed the old values.
        self._torch.autograd.graph.increment_version(obj)

    def copy_back(self, array: Array) -> None:
        array.source.detach().copy_(array.owner)
