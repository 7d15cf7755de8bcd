"""Compares the estimate with the measured times of kernels that it was not fitted on. It needs no GPU.

python examples/benchmarks/estimate/validate.py [chart.svg]
"""

import itertools
import statistics
import sys

import matplotlib
import products
from matplotlib.figure import Figure
from suite import GPU, cases_of, estimated_seconds, measured_seconds

#: Each set's groups of cases: the students' kernels, the library's plans, and the course's kernels.
SETS = {
    "First set": [("kernels",), ("plans",), ("lessons", "solutions")],
    "Second set": [("other kernels",), ("other plans",), ("other lessons",)],
}
KINDS = {"copies, transposes, reductions and the like": "o", "the library's plans": "s", "the course": "^"}
MEASURED = measured_seconds()


def summary(name, ratios):
    errors = [abs(ratio - 1) for ratio in ratios]
    median, close = statistics.median(errors), sum(error <= 0.2 for error in errors)
    return f"| {name} | {len(ratios)} | {median:.0%} | {close} | {min(ratios):.2f} to {max(ratios):.2f} |"


def compared_lessons():
    """The rungs of each ladder with one another, and the kernels of each lesson with one another."""
    for ladder in products.LADDERS:
        yield from itertools.combinations(products.ladder(ladder), 2)
    for _, own in itertools.groupby(sorted(products.lessons()), key=lambda name: name.partition(":")[0]):
        yield from itertools.combinations(own, 2)


def draw(axes, title):
    low, high = 1, 1e6
    axes.plot([low, high], [low, high], color="0.4", linewidth=0.8, zorder=0)
    band = [low / 2, high / 2], [low * 2, high * 2]
    axes.fill_between([low, high], *band, color="0.92", zorder=-1, label="within a factor of 2")
    axes.set(xlim=(low, high), ylim=(low, high), xlabel=f"measured on an {GPU}, µs", title=title, aspect="equal")


estimated, table = {}, ["| Kernels | Count | Median error | Within 20% | Estimate / time |", "|---|---|---|---|---|"]
figure = Figure(figsize=(9, 4.8), layout="constrained")
for axes, (title, kinds) in zip(figure.subplots(1, 2, sharey=True), SETS.items(), strict=True):
    ratios = []
    for groups, (label, marker) in zip(kinds, KINDS.items(), strict=True):
        cases = cases_of(*groups)
        for name, case in cases.items():
            estimated[name] = estimated_seconds(case)
            ratios.append(estimated[name] / MEASURED[name])
            print(f"{ratios[-1]:6.2f} of {MEASURED[name] * 1e6:9.1f} µs  {name}", flush=True)
        points = ([seconds[name] * 1e6 for name in cases] for seconds in (MEASURED, estimated))
        axes.loglog(*points, marker, markersize=3.5, alpha=0.75, label=label)
    draw(axes, f"{title}: {len(ratios)} kernels")
    table.append(summary(title, ratios))
print(*table, sep="\n")

pairs = [sorted(pair, key=MEASURED.get) for pair in compared_lessons()]
apart = [(fast, slow) for fast, slow in pairs if MEASURED[slow] > 1.2 * MEASURED[fast]]
wrong = [(fast, slow) for fast, slow in apart if estimated[fast] >= estimated[slow]]
print(f"Of {len(apart)} pairs of lessons' kernels that differ by over 20%, these are in the wrong order: {wrong}")

figure.axes[0].set_ylabel("estimated, µs")
figure.axes[0].legend(frameon=False, loc="upper left", fontsize="small")
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": GPU}):
    figure.savefig(sys.argv[1] if sys.argv[1:] else "estimate.svg", metadata={"Date": None})
