"""Prints a suite of bfloat16 problems of random sizes, which the cost model was not fitted on.

python examples/benchmarks/random_suite.py > random.json
cutlass-numba profile --suite random.json
"""

import json
import random

rng, records = random.Random(2026), []
while len(records) < 100:
    m, n, k = (step * round(2 ** rng.uniform(low, 14) / step) for low, step in ((3, 8), (7, 64), (7, 64)))
    if m * n * k < 2**38:
        sizes = {"m": m, "n": n, "k": k}
        records.append({"group": "random", **sizes, "dtype": "bf16", "a": "row", "b": rng.choice(["row", "column"])})
print(json.dumps({"format": 1, "records": records}, indent=1))
