"""distilgpt2 with every MLP layer swapped for ours, which gives the model's own logits.

pip install torch transformers
python examples/distilgpt2_logits.py [a folder | a model's name on Hugging Face]
"""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import cutlass_numba as cn
from cutlass_numba.torch import Linear

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2").to(device).eval()
tokens = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]], device=device)


def ours(layer, **options):
    """GPT-2 keeps its weights as (in, out). tf32 would be faster, and float32 keeps the comparison tight."""
    fused = Linear(*layer.weight.shape, device=device, **options)
    fused.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    return fused


with torch.no_grad():
    expected = model(tokens).logits
    for block in model.transformer.h:
        up = ours(block.mlp.c_fc, epilogue=partial(cn.math.gelu, approximate="tanh"))
        block.mlp = torch.nn.Sequential(up, ours(block.mlp.c_proj))
    logits = model(tokens).logits

torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
print(f"The logits match: the largest difference is {(logits - expected).abs().max():.1e}.")
