"""Quantised operands beside cuBLAS: each result is verified, and then timed. It needs a GPU and PyTorch.

Humming runs beside the first case, if `humming-kernels` is installed.
"""

from importlib.util import find_spec

import torch

import cutlass_numba as cn
from cutlass_numba.runtime.timer import measure

LAYER = 14336, 4096  # (N, K)
OTHER_LAYERS = (11008, 4096), (4096, 11008), (12288, 4096), (27648, 5120), (8192, 28672), (3584, 3584), (2048, 8192)
DECODE, PREFILL = (1, 8, 16, 32, 64), (256, 2048)
SCALED_SHAPES = (4096, 7168, 16384), (4096, 7168, 2048), (128, 7168, 16384)
OTHER_SCALED_SHAPES = (4096, 24576, 1536), (2048, 4096, 7168), (768, 7168, 2048), (256, 4096, 7168), (32, 24576, 1536)
ROTATED_BYTES = 110e6  # of copies of the weights, which together outgrow the L2 cache


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def copies(size_bytes):
    return range(max(3, round(ROTATED_BYTES / size_bytes)))


def int4(weight):
    return cn.quantize(weight, cn.int4, (1, 128)).T


def mxfp4(weight):
    return cn.quantize(weight, cn.float4_e2m1fn, (1, 32), scale_dtype=cn.float8_e8m0fnu).T


def nf4(weight):
    """Random codes, which take as long as real ones."""
    packed = torch.randint(256, (weight.numel() // 2, 1), device="cuda", dtype=torch.uint8)
    return cn.Quantized.from_nf4(packed, torch.rand(weight.numel() // 64, device="cuda"), weight.shape)


def gptq(weight):
    """The same, with zeros. Its scales have the activations' type."""
    n, k = weight.shape
    words = [
        torch.randint(2**31, shape, device="cuda", dtype=torch.int32) for shape in ((k // 8, n), (k // 128, n // 8))
    ]
    return cn.Quantized.from_gptq(*words, random(k // 128, n))


def humming(weight):
    """It quantises the weight in its own way."""
    from humming.layer import HummingLayer

    (n, k), form = weight.shape, {"dtype": "int4", "group_size": 128}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=form, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def report(title, shape, seconds, errors):
    """The ratios are speeds over that of "theirs"."""
    ours, theirs = seconds["ours"], seconds["theirs"]
    peer = f"{theirs / seconds['Humming']:.2f}" if "Humming" in seconds else ""
    times = f"{1e6 * ours:.1f} | {1e6 * theirs:.1f} | {theirs / ours:.2f} | {peer}"
    print(f"| {title} | {'x'.join(map(str, shape))} | {times} | {errors[0]:.4e} | {errors[1]:.4e} |")


def four_bits(quantize, layer, sizes, with_humming=False):
    """Against cuBLAS on the same weights in bfloat16."""
    n, k = layer
    weights = [quantize(random(n, k)) for _ in copies(n * k / 2)]
    dense = [weight.T.dequantize(cn.bfloat16).T for weight in weights]
    contestants = {"ours": lambda x, i: cn.gemm(x, weights[i]), "theirs": lambda x, i: x @ dense[i]}
    if with_humming:
        peers = [humming(weight.T) for weight in dense]
        contestants["Humming"] = lambda x, i: peers[i](x)
    for m in sizes:
        operands = [(random(m, k), i) for i in range(len(weights))]
        exact = operands[0][0].double() @ dense[0].double()
        errors = [error(function(*operands[0]), exact) for function in contestants.values()]
        assert errors[0] < 2**-8 and max(errors) < 0.2, errors
        seconds = measure(contestants, operands, pause_seconds=0.02 if m > max(DECODE) else 0)
        report(quantize.__name__, (m, n, k), seconds, errors)


def block_scaled(m, n, k):
    """A has a scale for each 128 of a row, and B for each 128 x 128. They lie as `_scaled_mm` needs them."""
    a, b = random(m, k).to(torch.float8_e4m3fn), random(n, k).to(torch.float8_e4m3fn).T
    scales = torch.rand(k // 128, m, device="cuda").T, torch.rand(n // 128, k // 128, device="cuda").T
    return cn.Quantized(a, scales[0], (1, 128)), cn.Quantized(b, scales[1], (128, 128)), a, b, *scales


def eight_bits(shape):
    contestants = {
        "ours": lambda a, b, *_: cn.gemm(a, b),
        "theirs": lambda _, __, *parts: torch._scaled_mm(*parts, out_dtype=torch.bfloat16),
    }
    operands = [block_scaled(*shape) for _ in copies(shape[1] * shape[2])]
    _, _, a, b, of_a, of_b = operands[0]
    spread = of_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    exact = (a.double() * of_a.repeat_interleave(128, 1)) @ (b.double() * spread)
    errors = [error(function(*operands[0]), exact) for function in contestants.values()]
    assert errors[0] < 2**-8, errors
    report("block-scaled fp8", shape, measure(contestants, operands, pause_seconds=0.02), errors)


def main():
    print(f"{torch.cuda.get_device_name()}\n")
    print(
        "| Format | M x N x K | Ours, us | cuBLAS, us | Ratio | Humming's | Our error | cuBLAS's |\n" + "|---" * 8 + "|"
    )
    four_bits(int4, LAYER, DECODE + PREFILL, with_humming=find_spec("humming") is not None)
    for quantize in nf4, mxfp4, gptq:
        four_bits(quantize, LAYER, DECODE + PREFILL)
    for shape in SCALED_SHAPES + OTHER_SCALED_SHAPES:
        eight_bits(shape)
    for layer in OTHER_LAYERS:
        four_bits(int4, layer, (4, 48, 400))


if __name__ == "__main__":
    main()
