"""The first MLP layer of distilgpt2, with its real weights, as one fused kernel.

pip install safetensors huggingface_hub
python examples/distilgpt2_mlp.py [model.safetensors | a model's name on Hugging Face]
"""

import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open

import cutlass_numba as cn

source = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
if not Path(source).is_file():
    from huggingface_hub import hf_hub_download

    source = hf_hub_download(source, "model.safetensors")

with safe_open(source, "numpy") as file:
    weight, bias = (file.get_tensor(f"transformer.h.0.mlp.c_fc.{name}") for name in ("weight", "bias"))
    scale, shift = (file.get_tensor(f"transformer.h.0.ln_2.{name}") for name in ("weight", "bias"))
    embedded = file.get_slice("transformer.wte.weight")[1000:1100] + file.get_slice("transformer.wpe.weight")[:100]

# Inputs of the size that the layer expects: 100 tokens' embeddings, through the layer norm that comes before it.
normalised = (embedded - embedded.mean(-1, keepdims=True)) / embedded.std(-1, keepdims=True) * scale + shift
x, weight = normalised.astype(np.float16), weight.astype(np.float16)


def activation(product):
    return cn.math.gelu(product + bias, approximate="tanh")


plan = cn.plan(x, weight, epilogue=activation, config=cn.GemmConfig(split_k=1))
y = plan(x, weight)

print(plan.explain())
cn.testing.assert_gemm_close(y, x, weight, plan=plan)
difference = np.abs(y - activation(x.astype(np.float64) @ weight)).max()
print(f"\nThe layer matches NumPy: the largest difference is {difference:.1e}, in values of up to {y.max():.1f}.")
