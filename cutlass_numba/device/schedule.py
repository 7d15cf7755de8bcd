"""Turns a problem and a hierarchy into the list of launches that solves it: repack, multiply, reduce."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.divide import FastDivmod
from cutlass_numba.device import operands
from cutlass_numba.device.assembly import Hierarchy
from cutlass_numba.device.operands import Shape, int32
from cutlass_numba.device.problem import ALIGNMENT, MAX_EXTENT, SLOT_WORKSPACE, Problem, Scalar, View
from cutlass_numba.dtypes import DType
from cutlass_numba.epilogue.linear_combination import Convert, LinearCombination
from cutlass_numba.epilogue.sweep import Sweep
from cutlass_numba.epilogue.tma import RUN, TmaEpilogue
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.errors import ShapeError
from cutlass_numba.kernel.fixup import ParallelSplit, SerialSplit, Unsplit
from cutlass_numba.kernel.reduce_split_k import ReduceSplitK
from cutlass_numba.kernel.repack import Repack
from cutlass_numba.kernel.scheduler import StreamKScheduler, TileGrid, TileScheduler, ceil_div
from cutlass_numba.numeric import widened
from cutlass_numba.runtime import build
from cutlass_numba.runtime.array import contiguous_strides
from cutlass_numba.threadblock.storage import round_up

WORKSPACE_ALIGNMENT = 256
LINE_BYTES = 128  # repacked lines start on cache lines
LARGE_OUTPUT = 2**20  # elements: from here on, a kernel of its own for runs of 2 is worth its compile


@dataclass(frozen=True)
class Step:
    """One launch. `purpose` says in words what it does and why."""

    purpose: str
    component: Any
    kernel: Any
    blocks: int
    cluster: int
    arguments: tuple
    launch: Any


@dataclass
class Schedule:
    """The launches for `problem`. It holds no address, so every call with the same strides can use it."""

    problem: Problem
    hierarchy: Hierarchy
    backend: Any
    steps: list[Step] = field(default_factory=list)
    workspace_bytes: int = 0
    main: Step | None = None

    def __post_init__(self) -> None:
        problem = self.problem
        if problem.is_empty:
            return
        if problem.overlaps:
            shape = problem.output_shape
            problem = replace(problem, outputs=tuple(self._dense(view.dtype, shape) for view in problem.outputs))
        if problem.k == 0:
            nothing = View(SLOT_WORKSPACE, widened(problem.arithmetic.accumulator), (0,) * (len(problem.batch) + 3))
            self._reduce(problem, nothing, 0, "run the epilogue alone, as there is nothing to multiply")
        else:
            self._multiply(problem)
        if problem.overlaps:
            for source, target in zip(problem.outputs, self.problem.outputs, strict=True):
                self._copy(
                    "copy the result into place, as it overlaps an input", source, target, problem.output_shape, 1
                )

    def _reserve(self, size_bytes: int) -> int:
        offset = self.workspace_bytes
        self.workspace_bytes += round_up(size_bytes, WORKSPACE_ALIGNMENT)
        return offset

    def _dense(self, dtype: DType, shape: Shape, line_bytes: int = 2 * ALIGNMENT) -> View:
        """A new array in the workspace, with aligned lines."""
        padded = (*shape[:-1], round_up(shape[-1], max(8, line_bytes // dtype.itemsize)))
        offset_bytes = self._reserve(prod(padded) * dtype.itemsize)
        return View(SLOT_WORKSPACE, dtype, contiguous_strides(padded), 0, offset_bytes)

    def _compile(self, component: Any, arguments: tuple, name: str, min_blocks: int | None = None) -> Any:
        target = self.hierarchy.machine.target
        return build(component, arguments, target, name=name, max_threads=component.threads, min_blocks=min_blocks)

    def _add(self, purpose: str, component: Any, kernel: Any, blocks: int, arguments: tuple, cluster: int = 1) -> Step:
        if blocks > MAX_EXTENT:
            raise ShapeError(f"this GEMM takes {blocks} blocks, and a launch has at most {MAX_EXTENT}; split the batch")
        launch = self.backend.prepare(
            kernel,
            (blocks, 1, 1),
            (component.threads, 1, 1),
            arguments,
            cluster=(cluster, 1, 1),
            shared_bytes=component.shared_bytes,
            overlap=self.hierarchy.machine.target.has_clusters,
        )
        self.steps.append(Step(purpose, component, kernel, blocks, cluster, arguments, launch))
        return self.steps[-1]

    def _copy(
        self,
        purpose: str,
        source: View,
        target: View,
        shape: Shape,
        run: int,
        *,
        conjugates: bool = False,
        zeros: bool = False,
    ) -> None:
        """Copies in runs of `run`, for which `target`'s lines must be padded. With `zeros`, reads nothing."""
        transposes = run > 1 and shape[-2] > 1 and abs(source.strides[-2]) == 1 and abs(source.strides[-1]) > 1
        run *= 2 if transposes else 1  # a whole sector for each thread
        lines, runs = shape[-2], ceil_div(shape[-1], run)
        extents = (*shape[:-2], *((runs, lines) if transposes else (lines, runs)))
        if prod(extents) > MAX_EXTENT:
            raise ShapeError(f"an array of {shape} is too large to repack in one launch; pass an aligned copy")
        divisors = tuple(map(FastDivmod.parameter, extents[1:]))
        tensors = operands.strided_argument(source), operands.strided_argument(target)
        arguments = (int32(prod(extents)), divisors, int32(0 if zeros else shape[-1]), *tensors)
        repack = Repack(run, transposes, conjugates)
        kernel = self._compile(repack, arguments, "repack")
        self._add(purpose, repack, kernel, ceil_div(prod(extents), repack.threads), arguments)

    def _operand(self, problem: Problem, axis: int, dtype: DType, k_major: bool, loader: Any) -> Any:
        """The argument for A (`axis` 0) or B of `problem`, after a repacking launch if it needs one."""
        view, mn = (problem.a, problem.m) if axis == 0 else (problem.b, problem.n)
        name, interleaves = "ab"[view.slot], axis == 1 and problem.gate == "halves"
        view, shape = (view, (mn, problem.k)) if k_major else (view.transposed, (problem.k, mn))
        batch = tuple(n if stride else 1 for n, stride in zip(problem.batch, view.strides, strict=False))
        reason = (
            (view.dtype != dtype and f"{view.dtype} must become {dtype}")
            or (problem.conjugate[axis] and "it must be conjugated")
            or (interleaves and "its halves must be interleaved")
            or operands.obstacle(view, (*batch, *shape), self.hierarchy.is_wgmma)
        )
        if reason:
            is_wide = shape[-1] * dtype.itemsize >= 4 * LINE_BYTES
            packed = self._dense(dtype, (*batch, *shape), LINE_BYTES if is_wide else 2 * ALIGNMENT)
            source, target, extents = view, packed, (*batch, *shape)
            if interleaves:  # line i of half h goes to line 2 i + h
                *outer, line, element = view.strides
                source = replace(view, strides=(*outer, line * (mn // 2), line, element))
                *outer, line, element = packed.strides
                target, extents = (
                    replace(packed, strides=(*outer, line, 2 * line, element)),
                    (*batch, 2, mn // 2, problem.k),
                )
            run = ALIGNMENT // dtype.itemsize
            self._copy(f"repack {name}: {reason}", source, target, extents, run, conjugates=problem.conjugate[axis])
            strides = [stride * (n > 1) for stride, n in zip(packed.strides, batch, strict=False)]
            view = replace(packed, strides=(*strides, *packed.strides[-2:]))
        if self.hierarchy.is_wgmma:
            return operands.tma_argument(view, (*batch, *shape), loader.box, loader.tile)
        return operands.operand_argument(view, (*batch, *shape))

    def _visitor(self, problem: Problem, width: int) -> Visitor:
        shape = problem.output_shape

        def source(x: Any) -> Any:
            if isinstance(x, View):
                return operands.tensor_argument(x, shape, width, is_source=True)
            return operands.scalar_argument(x) if isinstance(x, Scalar) else x

        return Visitor(
            (int32(shape[-2]), int32(shape[-1])),
            tuple(operands.tensor_argument(view, shape, width) for view in problem.outputs),
            LinearCombination(problem.x_dtype, source(problem.alpha), source(problem.beta)),
            tuple(map(source, problem.c)),
            problem.program,
            tuple(map(source, problem.inputs)),
            problem.parts,
        )

    @staticmethod
    def _width(outputs: tuple[View, ...], shape: Shape, parts: int = 1) -> int:
        """The longest run of columns that every output takes in one access."""
        longest = min(4, ALIGNMENT // max(view.dtype.itemsize for view in outputs))
        for width in (longest, 2) if prod(shape) >= LARGE_OUTPUT and longest > 2 else (longest,):
            if shape[-1] % width == 0 and all(view.is_aligned(shape, width * view.dtype.itemsize) for view in outputs):
                return width
        return 1

    def _epilogue(self, outputs: tuple[View, ...], shape: Shape, parts: int, transposed: bool) -> tuple[Any, int]:
        """The path to memory for these outputs, and the run that it visits."""
        view = outputs[0]
        is_plain = (
            len(outputs) == 1 and parts == 1 and not transposed and shape[-1] * view.dtype.itemsize % ALIGNMENT == 0
        )
        if is_plain and not operands.obstacle(view, shape, True) and (fast := self.hierarchy.tma_epilogue(view.dtype)):
            return fast, RUN
        staged = self.hierarchy.staged_epilogue(self._width(outputs, shape), parts, transposed)
        return staged, staged.sweep.width

    def _multiply(self, problem: Problem) -> None:
        hierarchy, config, mainloop = self.hierarchy, self.hierarchy.config, self.hierarchy.mainloop
        swaps = config.swap_operands != problem.is_column_major
        if problem.is_column_major:
            problem = problem.transposed
        types, loaders = (hierarchy.arithmetic.a, hierarchy.arithmetic.b), (mainloop.loader_a, mainloop.loader_b)
        a, b = (self._operand(problem, i ^ swaps, types[i], hierarchy.k_major[i], loaders[i]) for i in (0, 1))
        extent = (problem.n, problem.m, problem.k) if swaps else (problem.m, problem.n, problem.k)

        rows, columns, k_tiles = TileGrid.counts(config.threadblock, config.cluster, extent)
        splits = ceil_div(k_tiles, config.cluster[2] * ceil_div(k_tiles, config.split_k * config.cluster[2]))
        splits = max(splits, min(2, config.split_k))  # a short K leaves slices empty, but takes the same kernel
        in_parallel = splits > 1 and config.split_k_mode == "parallel"
        if in_parallel:
            dtype = widened(problem.arithmetic.accumulator)
            shape = (*problem.batch, splits, problem.m, round_up(problem.n, 8))
            outputs = (self._dense(dtype, shape),)
            epilogue, width = self._epilogue(outputs, shape, 1, swaps)
            tensors = (operands.tensor_argument(outputs[0], shape, width),)
            visitor = Visitor((int32(shape[-2]), int32(shape[-1])), tensors, Convert(dtype))
        else:
            outputs, shape = problem.outputs, problem.output_shape
            epilogue, width = self._epilogue(outputs, shape, problem.parts, swaps)
            visitor = self._visitor(problem, width)
        if isinstance(epilogue, TmaEpilogue):
            visitor = replace(
                visitor, outputs=(operands.tma_argument(outputs[0], shape, epilogue.tile.shape, epilogue.tile),)
            )

        grid = TileGrid.of(config.threadblock, config.cluster, problem.batch, extent, config.swizzle)
        head = (a, b) if hierarchy.is_wgmma else (tuple(map(int32, extent)), a, b)
        self._launch_tiles(
            hierarchy.kernel(epilogue), head, grid, prod(problem.batch) * rows * columns, k_tiles, splits, visitor
        )
        if in_parallel:
            self._reduce(problem, outputs[0], splits, f"add up {splits} slices of K and run the epilogue")

    def _launch_tiles(
        self, gemm: Any, head: tuple, grid: TileGrid, tiles: int, k_tiles: int, splits: int, visitor: Visitor
    ) -> None:
        hierarchy, config = self.hierarchy, self.hierarchy.config
        streams = config.split_k_mode == "stream_k"
        is_persistent = streams or (hierarchy.is_wgmma and config.cluster[2] == 1)
        if tiles * (k_tiles if streams else splits) > MAX_EXTENT:
            raise ShapeError(f"this GEMM has {tiles} tiles, too many to number in 32 bits; split the batch")

        def arguments(workers: int, counters: int = 0, partials: int = 0) -> tuple:
            split: Any = ParallelSplit() if splits > 1 else Unsplit()
            if streams or (splits > 1 and config.split_k_mode == "serial"):
                places = (View(SLOT_WORKSPACE, dtypes.uint32, (), 0, offset) for offset in (counters, partials))
                split = SerialSplit(
                    hierarchy.mainloop.layout, hierarchy.warps, grid.blocks, *map(operands.pointer, places)
                )
            if streams:
                return *head, StreamKScheduler.of(grid, tiles, k_tiles, workers), split, visitor
            return (
                *head,
                TileScheduler.of(grid, tiles, k_tiles, splits, workers if is_persistent else None),
                split,
                visitor,
            )

        final = arguments(1)
        name = "gemm_{}_{}x{}x{}".format(config.op_class, *config.threadblock)
        kernel = self._compile(gemm, final, name, hierarchy.min_blocks(gemm))
        workers, shared_tiles, slots = tiles * splits, tiles, tiles * splits
        if is_persistent:
            resident = self.backend.max_active_clusters(
                kernel, (gemm.threads, 1, 1), (grid.blocks, 1, 1), gemm.shared_bytes
            )
            workers = min(workers, resident)
            if streams:
                shared_tiles, _, workers = StreamKScheduler.split(tiles, k_tiles, resident)
                slots = shared_tiles + workers
        offsets: tuple = ()
        if isinstance(final[-2], SerialSplit):
            warps = grid.blocks * hierarchy.warps
            counters = self._dense(dtypes.uint32, (1, shared_tiles * warps))
            self._copy(
                "clear the counters of finished slices", counters, counters, (1, shared_tiles * warps), 4, zeros=True
            )
            offsets = (
                counters.offset_bytes,
                self._reserve(slots * warps * SerialSplit.slot_bytes(hierarchy.mainloop.layout)),
            )
        final = arguments(resident if streams else workers, *offsets)
        self.main = self._add("multiply", gemm, kernel, workers * grid.blocks, final, grid.blocks)

    def _reduce(self, problem: Problem, partials: View, parts: int, purpose: str) -> None:
        shape = problem.output_shape
        width = self._width(problem.outputs, shape)
        reduce = ReduceSplitK(Sweep((4, 8 * width * problem.parts), width, problem.parts, depth=1))
        extent = problem.m, problem.n, 1
        rows, columns, _ = TileGrid.counts(reduce.shape, (1, 1, 1), extent)
        grid = TileGrid.of(reduce.shape, (1, 1, 1), problem.batch, extent, 1)
        source = replace(operands.strided_argument(partials), strides=(*map(operands.int64, partials.strides[:-1]), 1))
        arguments = grid, source, int32(parts), self._visitor(problem, width)
        kernel = self._compile(reduce, arguments, "reduce_split_k")
        self._add(purpose, reduce, kernel, prod(problem.batch) * rows * columns, arguments)
