import numpy as np


def normal(*shape, dtype=np.float16, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def small_integers(*shape, dtype=np.float16, low=-3, high=3, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True).astype(dtype)
