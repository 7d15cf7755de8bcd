"""Prints a suite of problems drawn from a seed, so that speed is reported on shapes that nobody tuned for.

python examples/benchmarks/random_suite.py --seed 1 > fresh.json
cutlass-numba profile --suite fresh.json
"""

import argparse
import json
import math
import random

# The hidden size, the MLP's, and that of the joined query, key and value, of Llama 3 8B and 70B, Qwen2.5 7B and 14B,
# Mistral NeMo, Gemma 2 9B and Phi-3 mini.
MODELS = (
    (4096, 14336, 6144),
    (8192, 28672, 10240),
    (3584, 18944, 4608),
    (5120, 13824, 7168),
    (5120, 14336, 6144),
    (3584, 14336, 8192),
    (3072, 8192, 9216),
)
# Baidu's DeepBench, in families: the numbers of rows that it tries, and the (N, K) of the weights for them.
DEEPBENCH = (
    ((16, 32, 64, 128, 7000), ((1760, 1760), (2048, 2048), (2560, 2560), (4096, 4096))),
    (
        (1, 2, 4, 16, 32, 1500, 3000, 6000, 24000),
        ((7680, 2560), (3072, 1024), (6144, 2048), (4608, 1536), (8448, 2816)),
    ),
    ((1500, 3000, 6000, 24000, 48000), [(n, k) for n in (512, 1024) for k in (1536, 2048, 2560, 2816)]),
    ((700, 1500, 8457), [(n, k) for n in (35, 5124) for k in (2048, 2560)]),
    ((1, 2, 4, 8, 16), ((512, 512), (1024, 512), (512, 500000), (1024, 500000))),
)
OTHER_TYPES = ("float32", None), ("float32", "tf32"), ("float64", None), ("float8_e4m3fn", None), ("int8", None)
LAYOUTS = "row", "column"


def size(least, most, step=8):
    """Log-uniform, and a multiple of `step`."""
    return step * max(1, round(math.exp(rng.uniform(math.log(least), math.log(most))) / step))


def layer(least_rows, most_rows):
    """A language model's weight, stored (N, K)."""
    hidden, inner, joined = rng.choice(MODELS)
    n, k = rng.choice([(joined, hidden), (hidden, hidden), (inner, hidden), (hidden, inner)])
    return {"m": size(least_rows, most_rows, 1), "n": n, "k": k, "b": "column"}


def cube(least, most, step):
    sizes = {side: size(least, most, step) for side in "mnk"}
    return sizes | {"a": rng.choice(LAYOUTS), "b": rng.choice(LAYOUTS)}


def deepbench():
    rows, weights = rng.choices(DEEPBENCH, [len(rows) * len(weights) for rows, weights in DEEPBENCH])[0]
    n, k = rng.choice(weights)
    return {"m": rng.choice(rows), "n": n, "k": k, "dtype": "float16", "b": rng.choice(LAYOUTS)}


def other_type():
    dtype, kind_of_math = rng.choice(OTHER_TYPES)
    sizes = {"m": rng.choice([32, 512, 1536]), "n": size(1024, 4096, 256), "k": size(1024, 4096, 256)}
    return sizes | {"dtype": dtype, "b": "column"} | ({"math": kind_of_math} if kind_of_math else {})


GROUPS = {
    "decode": lambda: layer(1, 64),
    "serving": lambda: layer(96, 768),
    "prefill": lambda: layer(1000, 4000),
    "large": lambda: cube(3072, 8192, 256),
    "random": lambda: cube(128, 10000, 8),
    "medium": lambda: cube(256, 2048, 128),
    "skinny": lambda: {"m": size(4096, 16384, 128), "n": size(8, 128), "k": size(2048, 8192, 128), "b": "column"},
    "deep_k": lambda: {"m": size(64, 1024, 64), "n": size(64, 1024, 64), "k": size(16384, 131072, 1024)},
    "deepbench": deepbench,
    "unaligned": lambda: {side: size(1500, 5000, 2) + 1 for side in "mnk"},
    "other_types": other_type,
    "float64": lambda: cube(1500, 4000, 8) | {"dtype": "float64"},
    "complex": lambda: cube(1000, 2500, 8) | {"dtype": rng.choice(["complex64", "complex128"])},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--count", type=int, default=8, help="of problems in each group (default: 8)")
parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
flags, records = parser.parse_args(), []
for group in flags.groups:
    rng = random.Random(f"{flags.seed} {group}")
    records += [{"group": group, "dtype": "bfloat16"} | GROUPS[group]() for _ in range(flags.count)]
print(json.dumps({"format": 1, "records": records}, indent=1))
