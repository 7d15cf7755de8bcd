"""The speed of each lesson's product at 4096^3, as a table and a chart, from the times that `estimate/measure.py` took.

python examples/benchmarks/ladder.py [chart.svg]
"""

import json
import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

HERE, SIZE = Path(__file__).resolve().parent, 4096
COLOURS = {"float32": "#4477aa", "float16": "#228833", "int8": "#ccbb44"}

measured, rungs, colours = json.loads((HERE / "estimate" / "h100.json").read_text()), {}, []
for path in sorted((HERE.parent / "course").glob("*.py")):
    name = path.stem.replace("_", " ")
    if seconds := measured["seconds"].get(f"lesson {name}"):
        dtype = re.search(r"DTYPE, B_ORDER = np\.(\w+)", path.read_text("utf-8"))[1]
        rungs[f"{name.lstrip('0')}, {dtype}"] = 2 * SIZE**3 / seconds / 1e12
        colours.append(COLOURS[dtype])

print("| Lesson | TFLOP/s |\n|---|---|")
for name, rate in rungs.items():
    print(f"| {name} | {rate:.3g} |")
figure = Figure(figsize=(8, 4), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(list(rungs), list(rungs.values()), color=colours), fmt="%.3g", padding=3)
axes.set(xscale="log", xlim=(0.2, 1500), xlabel=f"TFLOP/s at {SIZE}³, measured on the {measured['device']}")
axes.xaxis.set_major_formatter("{x:g}")
axes.invert_yaxis()
with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ladder"}):
    figure.savefig(sys.argv[1] if sys.argv[1:] else "ladder.svg", metadata={"Date": None})
