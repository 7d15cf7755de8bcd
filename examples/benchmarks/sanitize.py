"""Small ragged GEMMs on every main loop, for `compute-sanitizer --tool memcheck|racecheck|synccheck python ...`."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
CASES = [
    (np.float32, {"op_class": "simt"}),
    (np.float16, {"op_class": "tensorop", "stages": 2}),
    (cn.bfloat16, {"op_class": "tensorop", "stages": 3, "split_k": 2}),
    (np.int8, {"op_class": "tensorop"}),
    (np.int8, {"op_class": "wgmma"}),
    (np.float16, {"op_class": "wmma", "split_k": 2, "split_k_mode": "serial"}),
    (cn.bfloat16, {"op_class": "wgmma", "cluster": (1, 1, 1)}),
    (cn.bfloat16, {"op_class": "wgmma", "threadblock": (128, 256, 64), "cluster": (2, 1, 1)}),
    (np.float16, {"op_class": "wgmma", "cluster": (1, 1, 2)}),
]
for dtype, fields in CASES:
    for (m, n, k), order in ((131, 77, 201), "C"), ((72, 136, 208), "F"):
        a, b, c = (rng.integers(-2, 3, shape).astype(dtype, order) for shape in ((m, k), (k, n), (m, n)))
        cn.testing.assert_gemm_close(cn.gemm(a, b, c, config=cn.GemmConfig(**fields), backend="gpu"), a, b, c)
print(f"{2 * len(CASES)} results match NumPy")
