"""Times GPU work fairly: in CUDA graphs, on operands that are not in the cache, with the contestants taking turns.

operands = rotations(a, b, d)
seconds = measure({"ours": lambda a, b, d: cn.gemm(a, b, out=d),
                   "cublas": lambda a, b, d: torch.mm(a, b, out=d)}, operands)
"""

import contextlib
import dataclasses
import functools
import math
import operator
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from cutlass_numba.dtypes import uint8
from cutlass_numba.errors import BackendError, ConfigError
from cutlass_numba.runtime import driver
from cutlass_numba.runtime.arrays.adapters import as_array
from cutlass_numba.runtime.arrays.array import Array, loaded_class
from cutlass_numba.runtime.arrays.device_array import DeviceArray
from cutlass_numba.runtime.backends.gpu.backend import gpu_backend
from cutlass_numba.runtime.backends.staging import ALLOCATION_ALIGNMENT

__all__ = ["host_seconds", "measure", "rotations", "timing_stream"]

Name = TypeVar("Name")

MAX_COPIES = 1024
MAX_CALLS = 4096  # in one graph
REPLAY_SECONDS = 2e-3  # long beside the start of a graph, and short beside a change of clocks


@functools.cache
def _stream(device: int) -> int:
    with driver.on_device(device):
        return int(driver.call("cuStreamCreate", driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))


def timing_stream(device: int | None = None) -> int:
    """The stream that `measure` captures. It is PyTorch's current one meanwhile; other callers pass it as `stream`."""
    return _stream(gpu_backend(device).device)


def _tensor_copies(tensor: Any, array: Array, count: int) -> Sequence[Any]:
    (low, high), itemsize = array.span, array.dtype.itemsize
    start, length = low % ALLOCATION_ALIGNMENT // itemsize, (high - low) // itemsize
    pitch = -(-(start + length) // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT
    buffer = tensor.new_empty((count, pitch))
    buffer[:, start : start + length] = tensor.detach().as_strided((length,), (1,))
    return buffer.as_strided((count, *array.shape), (pitch, *array.strides), start).unbind()


def _array_copies(array: Array, count: int, device: int) -> Sequence[Array]:
    low, high = array.span
    start = low % ALLOCATION_ALIGNMENT
    pitch = -(-(start + high - low) // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT
    buffer = DeviceArray((count * pitch,), uint8, device)
    first = buffer.pointer + start
    with driver.on_device(device):
        driver.call("cuCtxSynchronize")
        for index in range(count):
            driver.call("cuMemcpy", first + index * pitch, first if index else low, high - low)
    like = dataclasses.replace(as_array(buffer), shape=array.shape, strides=array.strides, dtype=array.dtype)
    first += array.pointer - low
    return [dataclasses.replace(like, pointer=first + index * pitch, stream=None) for index in range(count)]


def rotations(*arrays: Any) -> list[tuple[Any, ...]]:
    """Enough copies of `arrays` on the GPU to exceed twice its L2 cache, up to `MAX_COPIES`. None stays None.

    A copy has its original's values, strides and alignment. That of a PyTorch GPU tensor is a tensor; that of any other
    array is a description which `cn.gemm` and plans take. The originals are never among them.
    """
    described = [None if x is None else as_array(x) for x in arrays]
    present = [array for array in described if array is not None]
    backend = gpu_backend(next((array.device for array in present if array.device is not None), None))
    size_bytes = sum(array.span[1] - array.span[0] for array in present)
    count = min(MAX_COPIES, 2 * backend.l2_bytes // max(size_bytes, 1) + 1)

    def copies(array: Array | None) -> Sequence[Any]:
        if array is None:
            return [None] * count
        if array.storage is not None:
            views = {"shape": array.shape, "strides": array.strides, "dtype": array.dtype, "groups": array.groups}
            return [dataclasses.replace(x, **views, storage=x) for x in map(as_array, copies(array.storage))]  # type: ignore[arg-type]
        if array.device is not None and isinstance(array.source, loaded_class("torch", "Tensor")):
            return _tensor_copies(array.owner if array.is_copy else array.source, array, count)
        return _array_copies(array, count, backend.device)

    return list(zip(*map(copies, described), strict=True))


class _Graphs:
    """Captures and replays on the timing stream, through the driver alone."""

    def __init__(self, device: int, exits: contextlib.ExitStack) -> None:
        self.stream, self.exits = _stream(device), exits

    def _release(self, function: str, handle: Any) -> None:
        self.exits.callback(getattr(driver.bindings(), function), handle)  # unchecked: it fails only after a fault

    def capture(self, work: Callable[[], None]) -> Callable[[], Any]:
        mode = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.call("cuStreamBeginCapture", self.stream, mode)
        try:
            work()
        except BaseException:
            with contextlib.suppress(BackendError):
                self._release("cuGraphDestroy", driver.call("cuStreamEndCapture", self.stream))
            raise
        graph = driver.call("cuStreamEndCapture", self.stream)
        self._release("cuGraphDestroy", graph)
        if not driver.call("cuGraphGetNodes", graph)[1]:
            raise ConfigError("a timed function queued nothing on the timing stream; give it stream=timing_stream()")
        executable = driver.call("cuGraphInstantiate", graph, 0)
        self._release("cuGraphExecDestroy", executable)
        return functools.partial(driver.call, "cuGraphLaunch", executable, self.stream)

    def mark(self) -> Any:
        event = driver.call("cuEventCreate", 0)
        self._release("cuEventDestroy", event)
        driver.call("cuEventRecord", event, self.stream)
        return event

    def timed(self, work: Callable[[], Any]) -> Callable[[], float]:
        """Queues `work`. The result waits for it, and gives its seconds."""
        start, _, end = self.mark(), work(), self.mark()

        def seconds() -> float:
            driver.call("cuEventSynchronize", end)
            return float(driver.call("cuEventElapsedTime", start, end)) / 1e3

        return seconds


class _TorchGraphs(_Graphs):
    """PyTorch must do the capturing, so that memory which it allocates meanwhile lasts as long as the graph."""

    def __init__(self, device: int, exits: contextlib.ExitStack) -> None:
        super().__init__(device, exits)
        self.cuda = sys.modules["torch"].cuda
        exits.enter_context(self.cuda.stream(self.cuda.ExternalStream(self.stream, device)))

    def capture(self, work: Callable[[], None]) -> Callable[[], Any]:
        graph = self.cuda.CUDAGraph()  # `torch.cuda.graph` would also collect garbage and empty the allocator
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph.replay


@contextlib.contextmanager
def _graphs(device: int) -> Iterator[_Graphs]:
    torch = sys.modules.get("torch")
    with driver.on_device(device), contextlib.ExitStack() as exits:
        driver.call("cuCtxSynchronize")
        yield (_TorchGraphs if torch is not None and torch.cuda.is_initialized() else _Graphs)(device, exits)
        driver.call("cuCtxSynchronize")


def _cycle(function: Callable[..., Any], operands: Sequence[Sequence[Any]], calls: int) -> None:
    for index in range(calls):
        function(*operands[index % len(operands)])


def _typical(seconds: Mapping[Name, Sequence[float]]) -> dict[Name, float]:
    """Medians of the shares of each round's mean. Plain ones may lie on either side of a fall in the clock."""
    means = [statistics.fmean(each_round) for each_round in zip(*seconds.values(), strict=True)]
    return {
        name: statistics.median(map(operator.truediv, own, means)) * statistics.median(means)
        for name, own in seconds.items()
    }


def measure(
    contestants: Mapping[Name, Callable[..., Any]],
    operands: Sequence[Sequence[Any]] = ((),),
    *,
    rounds: int = 7,
    calls: int | None = None,
    warmup: int = 1,
    pause_seconds: float = 0,
    device: int | None = None,
) -> dict[Name, float]:
    """The median GPU seconds of one call of each function, with all that it launches and none of its host code.

    Each is called as `function(*operands[i])`, for `i` in rotation; see `rotations`. After `warmup` calls, `calls` of
    them are captured in a graph: by default 2 ms' worth, and always whole rotations. The graphs are then replayed in
    turn, `rounds` times, with the GPU left idle for `pause_seconds` before each.
    """
    if rounds < 1 or not operands or (calls is not None and calls < 1):
        raise ConfigError(f"rounds={rounds}, calls={calls} and {len(operands)} sets of operands must all be positive")
    with _graphs(gpu_backend(device).device) as graphs:
        entries = []
        for name, function in contestants.items():
            _cycle(function, operands, max(1, warmup))  # a first call may compile, load or allocate
            wanted = calls or REPLAY_SECONDS / max(graphs.timed(functools.partial(function, *operands[0]))(), 1e-6)
            count = math.ceil(min(wanted, MAX_CALLS) / len(operands)) * len(operands)
            entries.append((name, count, graphs.capture(functools.partial(_cycle, function, operands, count))))
        for _, _, replay in entries:  # the first replay uploads the graph, and raises the clocks
            replay()
        samples: dict[Name, list[tuple[Callable[[], float], int]]] = {name: [] for name in contestants}
        for turn in range(rounds):
            for name, count, replay in entries[:: -1 if turn % 2 else 1]:
                if pause_seconds:
                    driver.call("cuStreamSynchronize", graphs.stream)
                    time.sleep(pause_seconds)
                samples[name].append((graphs.timed(replay), count))
        return _typical({name: [read() / count for read, count in own] for name, own in samples.items()})


def host_seconds(function: Callable[[], Any], *, calls: int = 200, rounds: int = 9) -> float:
    """The median time for which one call keeps the host busy. Give it little GPU work, or a full queue will count."""
    samples = []
    with driver.on_device(gpu_backend(None).device):
        function()
        for _ in range(rounds):
            driver.call("cuCtxSynchronize")
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)
