"""From a call's arguments to the work as kernels see it."""

from cutlass_numba.device.problem.arguments import WORKSPACE_SLOT, Arguments
from cutlass_numba.device.problem.arithmetic import Arithmetic
from cutlass_numba.device.problem.fusions import NOTHING_FUSED, Fusions, Traces
from cutlass_numba.device.problem.lowering import lower
from cutlass_numba.device.problem.problem import (
    LINE_BYTES,
    SECTOR_BYTES,
    Alignments,
    Extent,
    Form,
    Problem,
    ReducedOutput,
    Reduction,
)
from cutlass_numba.device.problem.signature import MAX_EXTENT, NUMBER_TYPES, Result, Settings
from cutlass_numba.device.problem.view import Group, Scalar, Shape, View, spacing, with_views
