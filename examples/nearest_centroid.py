"""The assignment step of k-means. The matrix of distances is never written."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
points, centroids = (rng.standard_normal((count, 48)).astype(np.float32) for count in (300, 70))
point_norms, centroid_norms = (points**2).sum(axis=1), (centroids**2).sum(axis=1)


def nearest(dots):
    squared = point_norms[:, None] - 2 * dots + centroid_norms
    return squared.argmin(axis=1), np.sqrt(squared.min(axis=1))


labels, distances = cn.gemm(points, centroids.T, epilogue=nearest)

expected = np.linalg.norm(points[:, None].astype(np.float64) - centroids, axis=2)
np.testing.assert_array_equal(labels, expected.argmin(axis=1))
np.testing.assert_allclose(distances, expected.min(axis=1), rtol=1e-5)
print("the nearest centroids match NumPy")
