"""Turns a problem and a hierarchy into the launches that solve it: repack, multiply, reduce."""

from dataclasses import replace
from functools import partial
from math import gcd, prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.device.choice import Hierarchy, Store
from cutlass_numba.device.choice.serving import serving
from cutlass_numba.device.problem import LINE_BYTES, SECTOR_BYTES, WORKSPACE_SLOT, Group, Problem, Scalar, Shape, View
from cutlass_numba.device.problem.view import Halves
from cutlass_numba.device.schedule import operands, passes
from cutlass_numba.device.schedule.operands import int32
from cutlass_numba.device.schedule.schedule import Draft, Schedule
from cutlass_numba.device.schedule.tiles import Multiply, launch_tiles
from cutlass_numba.device.schedule.turns import turns
from cutlass_numba.dtypes import DType
from cutlass_numba.epilogue import Convert, LinearCombination, Visitor
from cutlass_numba.epilogue.blocks import BlockEpilogue, BlockSweep, BlockVisitor
from cutlass_numba.epilogue.lanes import BlockLanes
from cutlass_numba.epilogue.sweep import Sweep
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.kernel import ReduceSplitK, TileGrid
from cutlass_numba.kernel.finish_reductions import States
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.numeric import widened
from cutlass_numba.runtime import ACCESS_ALIGNMENT, Backend
from cutlass_numba.threadblock.paired import PairedTmaTensor
from cutlass_numba.threadblock.storage import round_up

STREAMED_BYTES = 24 << 20  # each half of a Hopper's L2 cache keeps a copy of what it reads, so more cannot stay
LARGE_OUTPUT = 2**20  # elements: from here on, a kernel of its own for runs of 2 is worth its compile


def build_schedule(problem: Problem, hierarchy: Hierarchy, backend: Backend) -> Schedule:
    draft = Draft(backend, serving(problem, hierarchy), (problem,))
    for turn in turns(draft, problem):
        builder = Builder(draft, turn)
        if multiply := builder.begin():
            launch_tiles(draft, multiply)
        builder.end()
    return draft.finished()


def _alternating(view: View, half: int) -> View:
    """A view of the same (*batch, line, K) that takes lines from its two halves in turn."""
    groups = view.groups or (None,) * len(view.strides)
    if groups[-2] is not None:
        return view.remapped(-2, Halves(half))
    view = view.with_family(lambda x: _alternating(x, half))
    if not view.strides[-2]:
        return view
    return view._replace(groups=(*groups[:-2], Group(2, half * view.strides[-2]), groups[-1]))


def _width(outputs: tuple[View, ...], shape: Shape) -> int:
    """The longest run of columns that every output takes in one access."""
    longest = min([4, *[ACCESS_ALIGNMENT // view.dtype.itemsize for view in outputs]])
    for width in (longest, 2) if prod(shape) >= LARGE_OUTPUT and longest > 2 else (longest,):
        if shape[-1] % width == 0 and all([view.is_aligned(shape, width) for view in outputs]):
            return width
    return 1


def _final_sweep(problem: Problem, width: int) -> Sweep:
    """A warp's part of the launch that adds up the slices of K, or that has none to add."""
    run = width * problem.parts
    if problem.k or prod(problem.output_shape) < LARGE_OUTPUT:
        return Sweep((4, 8 * run), width, problem.parts)
    if any(x.position.strides[-2] for x in problem.reductions):  # each warp leaves a row of partial results
        return Sweep((32, 8 * run), width, problem.parts, depth=8)
    return Sweep((8, 16 * run), width, problem.parts)  # with no sums to read, several runs keep loads in flight


class Builder:
    """Adds one problem's launches to a draft: those before its multiply, and those after.

    With `is_general`, the multiply assumes no alignment of what the epilogue touches, so one kernel serves any group.
    """

    def __init__(self, draft: Draft, problem: Problem, is_general: bool = False) -> None:
        self.draft, self.hierarchy, self.is_general = draft, draft.hierarchy, is_general
        self.states: list[States] = []
        self.copies: list[tuple[View, View, Shape]] = []  # from the workspace into place, at the very end
        self.partials: View | None = None  # the slices' sums, if a later launch adds them up
        self.splits = 0
        if not problem.is_empty:
            narrow = zip(problem.narrow_outputs, problem.narrow_widths, strict=True)
            problem = problem._replace(
                outputs=tuple([self._writable(problem, view) for view in problem.outputs]),
                narrow_outputs=tuple([self._writable(problem.narrowed(width), view) for view, width in narrow]),
            )
        self.swaps = self.hierarchy.config.swap_operands != problem.is_column_major
        self.problem = problem.transposed if problem.is_column_major and problem.k else problem
        self.is_streamed = not problem.is_grouped and self._reads_once()

    def _reads_once(self) -> bool:
        """Whether one wave of blocks reads operands that are too large to stay in the L2 cache for a later call."""
        problem, (m, n, _) = self.problem, self.hierarchy.config.threadblock
        rows, columns = (problem.n, problem.m) if self.swaps else (problem.m, problem.n)
        tiles = prod(problem.batch) * ceil_div(rows, m) * ceil_div(columns, n)
        operand_bytes = (problem.m * problem.a.bits + problem.n * problem.b.bits) * problem.k // 8
        return tiles <= self.draft.backend.multiprocessors and operand_bytes > STREAMED_BYTES

    def _writable(self, problem: Problem, output: View) -> View:
        """The output, unless it is packed or would overwrite an input. Then a stand-in, which is copied to it."""
        if not problem.overlaps and output.bits >= 8:
            return output
        written, shape = self.draft.like_result(dtypes.int8 if output.bits < 8 else output.dtype, problem)
        self.copies.append((written, output, shape))
        return written

    def begin(self) -> Multiply | None:
        """Adds any repacking. Returns the multiply, if there is one, for the caller to launch."""
        problem, hierarchy, config = self.problem, self.hierarchy, self.hierarchy.config
        if problem.is_empty or problem.k == 0:
            return None
        a = self._operand(0, hierarchy.form.arithmetic.a, hierarchy.mainloop.loader_a)
        b = self._kernels_b(hierarchy.form.arithmetic.b, hierarchy.mainloop.loader_b)
        extent = (problem.n, problem.m, problem.k) if self.swaps else (problem.m, problem.n, problem.k)

        k_tiles = ceil_div(problem.k, config.threadblock[2])
        slice_k_tiles = config.cluster[2] * ceil_div(k_tiles, config.split_k * config.cluster[2])
        # A short K leaves slices empty, but takes the same kernel.
        self.splits = max(ceil_div(k_tiles, slice_k_tiles), min(2, config.split_k))

        if self.splits > 1 and config.split_k_mode == "parallel":
            shape = (*problem.batch, self.splits, problem.m, round_up(problem.n, 8))
            self.partials = self.draft.dense(widened(problem.arithmetic.accumulator), shape)
            outputs, store = (self.partials,), self._store((self.partials,), shape, 1, False)
        else:
            outputs, shape = problem.outputs, problem.output_shape  # type: ignore[assignment]
            store = self._store(outputs, shape, problem.parts, bool(problem.reductions))._replace(block=problem.block)
        template = hierarchy.template(store, "grouped_gemm" if problem.is_grouped else "gemm")
        visitor = self._epilogue_visitor(template.component.epilogue, outputs, shape)
        arguments = hierarchy.family.operands(tuple(map(int32, extent)), a, b)
        return Multiply(template, arguments, visitor, problem.batch, extent, self.splits)

    def end(self) -> None:
        """Adds all that follows the multiply."""
        problem = self.problem
        if problem.is_empty:
            self._reductions((1, 1))
        elif problem.k == 0:
            nothing = View(WORKSPACE_SLOT, widened(problem.arithmetic.accumulator), (0,) * (len(problem.batch) + 3))
            reason = f"on blocks of {problem.block}" if problem.block else "as there is nothing to multiply"
            self._add_up(nothing, f"run the epilogue alone, {reason}")
        elif self.partials:
            self._add_up(self.partials, f"add up {self.splits} slices of K and run the epilogue")
        for reduced in problem.reduced_outputs:
            if 0 not in reduced.shape:
                written = self.draft.dense(reduced.output.dtype, reduced.shape) if problem.overlaps else reduced.output
                passes.finish_reductions(self.draft, reduced, self.states, written)
                if problem.overlaps:
                    self.copies.append((written, reduced.output, reduced.shape))
        for source, target, shape in self.copies:
            passes.copy(self.draft, source, target, shape)

    def _kernels_b(self, dtype: DType, loader: Any) -> Any:
        if not self.hierarchy.is_paired:
            return self._operand(1, dtype, loader)
        first, second = [self._operand(1, dtype, loader.half, half) for half in self.problem.b_halves or ()]
        return PairedTmaTensor(**vars(first), second=second)

    def _operand(self, position: int, dtype: DType, loader: Any, half: View | None = None) -> Any:
        """The argument for the kernel's A (`position` 0) or B, after a repacking launch if it needs one."""
        problem, which = self.problem, position ^ self.swaps
        view, mn = (problem.b, problem.n) if which else (problem.a, problem.m)
        if half is not None:
            view, mn = half, mn // 2
        alternates = which == 1 and problem.gate == "halves" and half is None
        if alternates:
            view = _alternating(view, mn // 2)
        extent, scales = (mn, problem.k), view.scales
        if not self.hierarchy.form.k_major[position]:
            view, extent = view.transposed, extent[::-1]
        shape = (*[n if stride else 1 for n, stride in zip(problem.batch, view.strides, strict=False)], *extent)
        conjugates = problem.conjugate[which]
        if view.fused:  # the prologue converts and conjugates
            dtype = view.dtype
        reason = (
            (view.dtype != dtype and f"{view.dtype} must become {dtype}")
            or (conjugates and not view.fused and "it must be conjugated")
            or (alternates and "its halves must be interleaved")
            or operands.obstacle(view, shape, loader)
        )
        if reason:
            is_long = extent[-1] * dtype.itemsize >= 4 * LINE_BYTES  # then each starts on a line of the cache
            packed = self.draft.dense(dtype, shape, LINE_BYTES if is_long else SECTOR_BYTES)
            passes.repack(
                self.draft, f"repack {view.name}: {reason}", view, packed, shape, conjugates and not view.fused
            )
            batch_strides = [stride if n > 1 else 0 for stride, n in zip(packed.strides, shape[:-2], strict=False)]
            view = packed._replace(strides=(*batch_strides, *packed.strides[-2:]), fused=view.fused)
        if problem.k_ends:
            view, shape = operands.with_moving_start(view, shape, loader)
        argument = operands.loaded_argument(
            loader, view, shape, (*problem.batch, *extent), conjugates, self.is_streamed
        )
        if problem.scale_k is None:
            return argument
        lines = 1 if problem.ends and which == 0 else loader.shape[0]  # a group may start at any row
        whole, tile = (*problem.batch, mn, problem.k), (lines, loader.shape[1])
        return replace(argument, scales=operands.scales_argument(scales, whole, tile, problem.scale_k > 0))

    def _store(self, outputs: tuple[View, ...], shape: Shape, parts: int, reduces: bool) -> Store:
        if self.is_general:
            return Store(1, parts, self.swaps, reduces)
        store = Store(_width(outputs, shape), parts, self.swaps, reduces)
        if self.swaps and not (self.partials or self.problem.is_light):
            return store
        if not all([operands.leaves_in_slabs(view, shape) for view in outputs]):
            return store
        return store._replace(bulk_dtypes=tuple([view.dtype for view in outputs]))

    def _epilogue_visitor(self, epilogue: Any, outputs: tuple[View, ...], shape: Shape) -> Visitor:
        lanes = epilogue.lanes if isinstance(epilogue, BlockEpilogue) else None
        epilogue = (lanes and epilogue.bulk) or epilogue
        if isinstance(epilogue, TmaEpilogue):
            block, width = (epilogue.block[0], epilogue.block[1] * self.problem.parts), epilogue.width
            boxed, is_ragged = zip(outputs, epilogue.tiles, strict=True), self.problem.ends is not None
            tensors: tuple = tuple([operands.slab_argument(view, shape, tile, is_ragged) for view, tile in boxed])
        else:
            block, width = ((1, 1), lanes.width) if lanes else (epilogue.sweep.block, epilogue.sweep.width)
            tensors = tuple([self._tensor(view, shape, width, is_source=False) for view in outputs])
        if self.partials:
            return Visitor((int32(shape[-2]), int32(shape[-1])), tensors, Convert(self.partials.dtype))
        by_quads = isinstance(epilogue, TmaEpilogue) and lanes is None and epilogue.reads_by_quads
        return self._visitor(tensors, width, block, lanes, by_quads)

    def _tensor(self, view: View, shape: Shape, width: int, *, is_source: bool) -> Any:
        if self.is_general:
            return operands.strided_argument(view)
        tensor = operands.tensor_argument(view, shape, width, is_source=is_source)
        return operands.in_blocks(tensor, view, self.problem.block)

    def _visitor(
        self, outputs: tuple, width: int, block: tuple[int, int], lanes: BlockLanes | None, by_quads: bool = False
    ) -> Visitor:
        problem, shape = self.problem, self.problem.output_shape

        def source(x: Any) -> Any:
            if isinstance(x, View):
                tensor = self._tensor(x, shape, width, is_source=True)
                return operands.read_by_quads(tensor, x, shape) if by_quads else tensor
            return operands.scalar_argument(x) if isinstance(x, Scalar) else x

        narrow = tuple(zip(map(operands.strided_argument, problem.narrow_outputs), problem.narrow_widths, strict=True))
        kind = Visitor if lanes is None else partial(BlockVisitor, lanes=lanes, narrow=narrow)
        return kind(
            extent=(int32(shape[-2]), int32(shape[-1])),
            outputs=outputs,
            operation=LinearCombination(problem.x_dtype, source(problem.alpha), source(problem.beta)),
            c=tuple(map(source, problem.c)),
            program=problem.program,
            inputs=tuple(map(source, problem.inputs)),
            parts=problem.parts,
            reductions=self._reductions(block),
        )

    def _reductions(self, block: tuple[int, int]) -> tuple:
        ends = [
            passes.reserve_reduction(self.draft, self.problem, reduction, block)
            for reduction in self.problem.reductions
        ]
        self.states = [states for _, states in ends]
        return tuple([start for start, _ in ends])

    def _add_up(self, partials: View, purpose: str) -> None:
        problem, shape = self.problem, self.problem.output_shape
        width = _width(problem.outputs, shape)
        sweep, lanes = _final_sweep(problem, width), None
        if problem.block:
            sweep = BlockSweep.of(problem.block, width := gcd(width, problem.block), problem.parts)
            lanes = BlockLanes(problem.block, sweep.lanes[1], width)
        kernel = ReduceSplitK(sweep)
        tiling = kernel.shape, (1, 1, 1)
        rows, columns, _ = TileGrid.counts(*tiling, (problem.m, problem.n, 1))
        grid = TileGrid.of(*tiling, problem.batch, (problem.m, problem.n, 1), 1)
        source = operands.strided_argument(partials)
        source = replace(source, strides=(*source.strides[:-1], 1))
        outputs = tuple([self._tensor(view, shape, width, is_source=False) for view in problem.outputs])
        arguments = grid, source, int32(self.splits), self._visitor(outputs, width, sweep.block, lanes)
        template = passes.template(self.draft, kernel, "reduce_split_k")
        self.draft.add(purpose, template, arguments, prod(problem.batch) * rows * columns)
