"""Pictures, drawn from the objects that the kernels use. Each shows inline in Jupyter, and has `.save(path)`."""

from cutlass_numba.viz.picture import Picture
from cutlass_numba.viz.subjects import fragment, layout, plan, thread_map

__all__ = ["Picture", "fragment", "layout", "plan", "thread_map"]
