"""Microbenchmarks: each stresses one part of the GPU. The estimate's constants are fitted on these alone."""

from micro import arithmetic, copies, memory, waiting

CASES = arithmetic.CASES | memory.CASES | waiting.CASES | copies.CASES
