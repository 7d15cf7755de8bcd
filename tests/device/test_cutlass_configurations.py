"""The configurations of CUTLASS 2.0's own device tests, checked as it checks them: small integers, exactly."""

import random

import numpy as np
import pytest
from support.arrays import small_integers
from support.cutlass_tables import or_skipped, records, table_rows

import cutlass_numba as cn

RECORDS = records("cutlass_unit_tests")
FAMILIES = sorted({record["family"] for record in RECORDS})


def stored(values, dtype, layout):
    if "Interleaved" in layout:
        return cn.pack(values, dtype, layout=layout)
    if dtype in ("int4", "uint4", "uint1"):
        return cn.pack(values, dtype, axis=int(layout == "row"))
    return np.asarray(values, dtype, order="C" if layout == "row" else "F")


def drawn(shape, dtype, seed):
    low, high = (0, 1) if dtype == "uint1" else (0, 2) if dtype[0] == "u" else (-2, 2)
    real, imag = (small_integers(*shape, dtype=np.int64, low=low, high=high, seed=seed + i) for i in (0, 9))
    return real + 1j * imag if "complex" in dtype else real


def check(record):
    fields = {
        name: record.get(name)
        for name in ("op_class", "threadblock", "warp", "instruction", "stages", "split_k", "split_k_mode")
    }
    (m, n, k), kw = (
        record["threadblock"],
        {"config": cn.GemmConfig(**fields), "math": record.get("math"), "accumulator": record["accumulator"]},
    )
    for m, n, k in (m + 3, n + 5, 5 * k + 3), (m + 64, 64, 6 * k):  # noqa: B020
        a, b, c = (
            drawn(shape, record[name][0], i)
            for i, (name, shape) in enumerate((("a", (m, k)), ("b", (k, n)), ("out", (m, n))))
        )
        out = stored(np.zeros((m, n), int), *record["out"])
        cn.gemm(stored(a, *record["a"]), stored(b, *record["b"]), stored(c, *record["out"]), beta=2, out=out, **kw)
        product = a @ (1 - b) + (1 - a) @ b if record.get("math") == "xor_popc" else a @ b
        limits = {"int8": (-128, 127), "int4": (-8, 7)}.get(record["out"][0])
        np.testing.assert_array_equal(np.asarray(out), np.clip(product + 2 * c, *limits) if limits else product + 2 * c)


@pytest.mark.parametrize("family", or_skipped(FAMILIES))
def test_a_configuration_of_each_family_is_exact(family):
    check(random.Random(0).choice([record for record in RECORDS if record["family"] == family]))


@pytest.mark.sweep
@pytest.mark.parametrize("record", table_rows("cutlass_unit_tests", "family"))
def test_every_configuration_is_exact(record):
    check(record)
