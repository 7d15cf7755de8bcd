"""A language model's loss straight from its hidden states. The logits are never written."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
tokens, width, vocabulary = 70, 64, 1000
hidden = rng.standard_normal((tokens, width)).astype(np.float16)
embeddings = (rng.standard_normal((vocabulary, width)) / 4).astype(np.float16)
labels, words = rng.integers(0, vocabulary, tokens, np.int32), np.arange(vocabulary, dtype=np.int32)


def loss(logits):
    return cn.math.logsumexp(logits, axis=-1) - np.where(words == labels[:, None], logits, 0).sum(axis=-1)


losses = cn.gemm(hidden, embeddings.T, epilogue=loss)

np.testing.assert_allclose(losses, loss(hidden.astype(np.float64) @ embeddings.T), rtol=1e-5)
print(f"the mean loss of {losses.mean():.3f} matches NumPy")
