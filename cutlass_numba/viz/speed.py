"""Charts of an estimate: its place on the roofline, and what its warps do as time passes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from cutlass_numba.emulator import Estimate
from cutlass_numba.emulator.timing import simulation
from cutlass_numba.emulator.timing.figures import FIGURES
from cutlass_numba.emulator.timing.result import duration
from cutlass_numba.emulator.timing.simulation import COPIES, TENSOR_CORES, Activity
from cutlass_numba.errors import ConfigError, DTypeError
from cutlass_numba.gpus import GPUS
from cutlass_numba.viz.picture import Picture, style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Estimates = Estimate | Mapping[str, Estimate]

_TERA, _MICROSECOND = 1e12, 1e-6
_STATES = {
    simulation.WORKING: ("working", "#3a9d5d"),
    simulation.FOR_MEMORY: ("waiting for memory", "#f2a9a0"),
    simulation.FOR_WARPS: ("waiting for other warps", "#f3dc8f"),
    simulation.FOR_TENSOR_CORES: ("waiting for tensor cores", "#c9c2ea"),
}
_UNITS = {COPIES: ("a load or a copy on its way", "#4b8fd0"), TENSOR_CORES: ("tensor cores at work", "#5b45a8")}
_BELOW: Any = "outside lower center"  # which Matplotlib's annotations lack
_MOST_TRACKS, _MAGNIFIED_TURNS = 16, 6


class _Chart(Picture):
    """A picture with axes in place of grids."""

    def __init__(self, title: str, inches: tuple[float, float], draw: Callable[["Figure"], None]) -> None:
        super().__init__(title, [])
        self._inches, self._draw = inches, draw

    def figure(self) -> "Figure":
        from matplotlib.figure import Figure

        with style():
            figure = Figure(figsize=self._inches, layout="constrained")
            figure.suptitle(self.title, fontsize=11, fontweight="bold")
            self._draw(figure)
        return figure


def _named(estimates: Estimates) -> dict[str, Estimate]:
    named = {estimates.longest.name: estimates} if isinstance(estimates, Estimate) else estimates
    if not isinstance(named, Mapping) or not named or not all(isinstance(x, Estimate) for x in named.values()):
        raise DTypeError(
            f"this {type(estimates).__name__} is not an estimate or a dict of them by name; "
            "make one with cn.emulator.estimate(lambda: kernel[grid, block](a, b, d))"
        )
    return {str(name): estimate for name, estimate in named.items()}


def roofline(estimates: Estimates) -> Picture:
    """Each estimate's speed against its operations for each byte of device memory, under the GPU's limits.

    Args:
        estimates: One from `cn.emulator.estimate`, or a dict of them by name.
    """
    named, roofs = _named(estimates), dict[str, float]()
    for name, estimate in named.items():
        roof = max(estimate.launches, key=lambda launch: launch.flops)._detail.roof
        if roof is None or not estimate.memory_bytes:
            lack = "does no arithmetic on floats or tensor cores" if roof is None else "moves nothing in device memory"
            raise ConfigError(f"{name!r} {lack}, so it has no place on a roofline; print its estimate instead")
        roofs[roof.name] = roof.rate / _TERA
    gpu = next(iter(named.values())).gpu
    slope = FIGURES[gpu].memory_rate / _TERA
    points = {name: (x.flops / x.memory_bytes, x.flops / x.seconds / _TERA) for name, x in named.items()}
    intensities = [x for x, _ in points.values()] + [rate / slope for rate in roofs.values()]
    left, right = min(intensities) / 8, max(intensities) * 8

    def draw(figure: "Figure") -> None:
        from matplotlib.ticker import LogLocator

        axes = figure.subplots()
        top = max(roofs.values())
        axes.loglog([left, top / slope], [left * slope, top], color="0.25")
        memory = f"device memory: {slope:.2g} TB/s"
        angle = np.degrees(np.arctan(1.2 * slope))
        along = {"rotation": angle, "transform_rotates_text": True, "rotation_mode": "anchor"}
        middle = np.sqrt(left * top / slope)
        axes.text(middle, 1.2 * slope * middle, memory, fontsize=8, ha="center", **along)
        for name, rate in roofs.items():
            axes.loglog([rate / slope, right], [rate, rate], color="0.25")
            axes.text(right / 1.1, rate * 1.07, f"{name}: {rate:,.0f} TFLOP/s", fontsize=8, ha="right")
        for number, (name, point) in enumerate(points.items()):
            label = f"{name}: {duration(named[name].seconds)}, bound by {named[name].bound}"
            axes.plot(*point, "osD^v"[number % 5], color=f"C{number}", markersize=8, alpha=0.85, label=label)
        axes.set(xlim=(left, right), ylim=(min(left * slope, *(y / 2 for _, y in points.values())), top * 2))
        axes.set(xlabel="operations for each byte of device memory", ylabel="TFLOP/s")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
        if np.ptp(np.log10(axes.get_ylim())) < 2:  # or it might have a single number on it
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.grid(color="0.92")
        figure.legend(loc=_BELOW, fontsize=9, frameon=False)

    return _Chart(f"The roofline of the {gpu}, with estimated speeds", (7, 4.6 + 0.2 * len(named)), draw)


def _row_name(row: tuple[int, ...] | str) -> str:
    if isinstance(row, str):
        return row
    if len(row) > 1 and row[-1] - row[0] == len(row) - 1:
        return f"warps {row[0]} to {row[-1]}"
    return f"warp{'s' * (len(row) > 1)} {', '.join(map(str, row))}"


def _tracks(activities: list[Activity]) -> list[list[Activity]]:
    """Those that overlap go on different tracks, as far as there is room."""
    tracks: list[list[Activity]] = []
    for activity in sorted(activities, key=lambda x: x.start):
        free = [track for track in tracks if track[-1].end <= activity.start]
        if free or len(tracks) == _MOST_TRACKS:
            (free[0] if free else min(tracks, key=lambda track: track[-1].end)).append(activity)
        else:
            tracks.append([activity])
    return tracks


def _rows(activities: list[Activity]) -> list[tuple[int, ...] | str]:
    rows = {activity.row for activity in activities}
    return [*sorted(row for row in rows if not isinstance(row, str)), *(unit for unit in _UNITS if unit in rows)]


def _draw_rows(axes: "Axes", activities: list[Activity], start: float, end: float) -> None:
    rows = _rows(activities)
    for position, row in enumerate(rows):
        own = [x for x in activities if x.row == row and x.end > start and x.start < end]
        tracks = _tracks(own) if row == COPIES else [own]
        for number, track in enumerate(tracks):
            height = 0.8 / len(tracks)
            for state, alike in groupby(sorted(track, key=lambda x: x.state), lambda x: x.state):
                label, colour = _UNITS[row] if isinstance(row, str) else _STATES[state]
                bars = [(x.start / _MICROSECOND, (x.end - x.start) / _MICROSECOND) for x in alike]
                place = position - 0.4 + number * height, height * (0.8 if len(tracks) > 1 else 1)
                axes.broken_barh(bars, place, facecolors=colour, label=label, rasterized=len(own) > 200, snap=False)
    axes.set_yticks(range(len(rows)), list(map(_row_name, rows)))
    axes.set(xlim=(start / _MICROSECOND, end / _MICROSECOND), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("µs", fontsize=8, labelpad=0)
    axes.tick_params(labelsize=8, length=2)


def _magnified(activities: list[Activity]) -> tuple[float, float]:
    """The start and the length of a few turns of the loop in which warps wait longest, once it is under way."""
    waits: dict[object, list[Activity]] = defaultdict(list)
    for activity in activities:
        if activity.site:
            waits[activity.row, activity.site].append(activity)
    repeated = [own for own in waits.values() if len(own) > 2 * _MAGNIFIED_TURNS]
    if not repeated:
        return 0, max(x.end for x in activities) / 4
    starts = [x.start for x in max(repeated, key=lambda own: sum(x.end - x.start for x in own))]
    return starts[len(starts) // 8], _MAGNIFIED_TURNS * float(np.median(np.diff(starts)))


def timeline(estimates: Estimates) -> Picture:
    """When the warps of a block work and wait, and when its copies and the tensor cores are busy.

    It draws the model's first block on one multiprocessor, and those that take its place in turn, beside a few steps
    magnified. Of several launches it draws the longest.

    Args:
        estimates: One from `cn.emulator.estimate`, or a dict of them by name, which share their scales of time.
    """
    named = _named(estimates)
    drawn = {name: estimate.longest._detail.activities for name, estimate in named.items()}
    for name in (name for name, activities in drawn.items() if not activities):
        raise ConfigError(f"the warps of {name!r} do nothing, so it has no timeline")
    end = max(x.end for activities in drawn.values() for x in activities)
    windows = {name: _magnified(activities) for name, activities in drawn.items()}
    length = max(length for _, length in windows.values())
    heights = [0.3 * len(_rows(activities)) + 0.2 for activities in drawn.values()]

    def draw(figure: "Figure") -> None:
        panels = figure.subplots(len(named), 2, squeeze=False, sharey="row", height_ratios=heights)
        key: dict[str, Any] = {}
        for (whole, part), (name, activities) in zip(panels, drawn.items(), strict=True):
            launch, start = named[name].longest, windows[name][0]
            _draw_rows(whole, activities, 0, end)
            _draw_rows(part, activities, start, start + length)
            whole.axvspan(start / _MICROSECOND, (start + length) / _MICROSECOND, fill=False, lw=1.2, zorder=3)
            sharing = min(launch.resident_blocks, -(-launch.blocks // GPUS[named[name].gpu].multiprocessors))
            company = f", one of {sharing} blocks on its multiprocessor" if sharing > 1 else ""
            whole.set_title(f"{name}: {duration(launch.seconds)} in all{company}", loc="left", fontsize=9.5)
            part.set_title("The boxed part, magnified", loc="left", fontsize=9.5)
            key |= {label: handle for handle, label in zip(*whole.get_legend_handles_labels(), strict=True)}
        labels = [label for label, _ in (*_STATES.values(), *_UNITS.values()) if label in key]
        figure.legend(handles=[key[x] for x in labels], loc=_BELOW, ncols=3, fontsize=8, frameon=False)

    title = f"An estimated timeline on the {next(iter(named.values())).gpu}"
    return _Chart(title, (11, 0.9 + sum(heights) + 0.65 * len(heights)), draw)
