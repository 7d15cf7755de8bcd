"""Fits the rates of `device/choice/rates.py` to what `time_tilings.py` measured. It needs SciPy, and no GPU.

python examples/benchmarks/fit_cost_model.py h100.csv h200.csv

The first pass fits the times. The second moves the rates towards those that choose the fastest tiling, which is all
that matters. A quarter of the problems take no part, and show how the choices carry over.
"""

import argparse
import csv
import functools
import itertools
import operator
import zlib

import numpy as np
from scipy import optimize, special
from time_tilings import SHAPE_FIELDS, Case

import cutlass_numba as cn
from cutlass_numba.device.choice.cost import Figures, Model
from cutlass_numba.device.choice.rates import MEMORY_SPEEDS, RATES, Rates
from cutlass_numba.device.choice.search import tables_for
from cutlass_numba.device.problem import Alignments, Extent
from cutlass_numba.runtime.backends.offline import OfflineBackend
from cutlass_numba.target import HOPPER

H100 = OfflineBackend("H100", HOPPER, 132, 50 << 20)
FITTED = Rates._fields[: Rates._fields.index("load_power")]
CYCLES_PER_MICROSECOND, LAUNCH_CYCLES = 1755, 2600
CLOCK_SHARE = 0.85  # of a race's mean error that is put down to the GPU's clock
TIME_WEIGHT = 8  # of the errors in time, beside the loss from choosing wrongly


@functools.cache
def columns_of(table):
    """The figures of its columns, under all that a row of timings says of them but the stages."""
    found = {}
    for (x, share), *figures in zip(table.columns, *table.model.x, strict=True):
        key = x.family.op_class, share > 0, x.is_swapped, *x.threadblock, *x.crew.warp[:2], *x.cluster
        found.setdefault(key, []).append(Figures(*figures))
    return found


def samples(rows):
    """For each timing of one problem that the search still has a tiling for: the model's inputs, and the time."""
    case = Case(rows[0] | {side: int(rows[0][side]) for side in "mnk"} | {"math": rows[0]["math"] or None}, H100)
    problem = case.problem
    table = tables_for(problem.form, problem.extent, cn.GemmConfig(), case.machine)[0]
    columns = columns_of(table)
    for row in rows:
        split_k = int(row["split_k"])
        if crews := columns.get(
            (row["op_class"], split_k > 1, *[int(row[name]) for name in ("swapped", *SHAPE_FIELDS)])
        ):
            figures = min(crews, key=lambda x: abs(x.stages - int(row["stages"])))
            if abs(figures.stages - int(row["stages"])) <= 2:
                yield figures, table.rounded(problem.extent), problem.alignments, split_k, float(row["us"])


class Timings:
    """Those of many races, each of which ends with cuBLAS."""

    def __init__(self, races):
        races = [(rows, own) for rows in races if (own := list(samples(rows)))]
        figures, extents, alignments, split_k, times = zip(*[x for _, own in races for x in own], strict=True)
        self.figures, self.extent = Figures(*np.array(figures, float).T), Extent(*np.array(extents, float).T)
        self.alignments, self.split_k = Alignments(*np.array(alignments).T), np.array(split_k, float)
        self.race = np.repeat(range(len(races)), [len(own) for _, own in races])
        self.starts = np.flatnonzero(np.diff(self.race, prepend=-1))
        self.memory_speeds = np.array([MEMORY_SPEEDS.get(rows[0]["gpu"], 1) for rows, _ in races])[self.race]
        self.logs = np.log(times)
        self.losses = self.logs - np.minimum.reduceat(self.logs, self.starts)[self.race]
        self.weights = np.maximum(np.exp(-4 * self.losses), 0.03)  # slow tilings need only be known as slow
        self.groups = np.array([rows[0]["group"] for rows, _ in races])
        _, group, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        self.race_weights = sizes[group] ** -0.5
        self.cublas = np.array([float(rows[-1]["us"]) for rows, _ in races])

    def estimates(self, logs_of_rates):
        rates = RATES._replace(**dict(zip(FITTED, np.exp(logs_of_rates), strict=True)))
        model = Model(self.figures, H100.multiprocessors, self.memory_speeds, rates)
        cycles = model.cycles(self.extent, self.alignments, self.split_k)
        return np.log((cycles + LAUNCH_CYCLES) / CYCLES_PER_MICROSECOND)

    def errors(self, estimates):
        """Mostly within each race, as the GPU's clock differs between them. A slow tiling must not look fast."""
        errors = estimates - self.logs
        means = np.bincount(self.race, errors * self.weights) / np.bincount(self.race, self.weights)
        errors -= CLOCK_SHARE * means[self.race]
        return errors * np.sqrt(np.where(errors < 0, 1, self.weights))

    def expected_loss(self, estimates):
        """Of a choice among the tilings within a percent or two of the best estimate. Large losses weigh more."""
        odds = np.exp((np.minimum.reduceat(estimates, self.starts)[self.race] - estimates) / 0.015)
        losses = np.bincount(self.race, odds * self.losses * (1 + 8 * self.losses)) / np.bincount(self.race, odds)
        return np.average(losses, weights=self.race_weights)

    def report(self, title, logs_of_rates):
        chosen = np.lexsort((self.estimates(logs_of_rates), self.race))[self.starts]
        print(f"\n| {title} | Over the fastest | Least | Over cuBLAS | Least |\n|---|---|---|---|---|")
        for group in np.unique(self.groups):
            own = self.groups == group
            ratios = -self.losses[chosen][own], (np.log(self.cublas) - self.logs[chosen])[own]
            print(f"| {group} |", *[f"{np.exp(x.mean()):.3f} | {np.exp(x.min()):.2f} |" for x in ratios])


def fit(timings, start):
    def residuals(x):
        return np.concatenate([timings.errors(timings.estimates(x)), 0.1 * (x - start)])

    def loss(x):
        estimates = timings.estimates(x)
        error = special.pseudo_huber(0.04, timings.errors(estimates)).mean()
        return timings.expected_loss(estimates) + TIME_WEIGHT * error

    close = optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=30).x
    return optimize.minimize(lambda x: 100 * loss(x) + 0.03 * np.sum((x - close) ** 2), close, tol=1e-2).x


def races_in(file):
    rows = []
    for row in csv.DictReader(file):
        rows.append(row)
        if row["op_class"] == "cublas":
            yield rows
            rows = []


def is_held_out(rows):
    return zlib.crc32(repr(operator.itemgetter(*"mnk")(rows[0])).encode()) % 4 == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", nargs="+", type=argparse.FileType())
    races = [race for file in parser.parse_args().timings for race in races_in(file)]
    fitted, held_out = Timings(itertools.filterfalse(is_held_out, races)), Timings(filter(is_held_out, races))
    before = np.log([getattr(RATES, name) for name in FITTED])
    after = fit(fitted, before)
    held_out.report("Held out, with today's rates", before)
    held_out.report("Held out", after)
    fitted.report("Fitted", after)
    print(*[f"{name}: {rate:.3g}" for name, rate in zip(FITTED, np.exp(after), strict=True)], sep="\n")
