"""What `estimate` gives, and how it prints."""

import linecache
import os
from collections import Counter
from dataclasses import dataclass, field

from cutlass_numba.emulator.timing.detail import Detail, Line

RESOURCES = "tensor cores", "arithmetic", "shared memory", "L1", "L2", "device memory"
_LAUNCHES_SHOWN, _LINES_SHOWN, _LEAST_SHOWN = 6, 12, 0.005


def duration(seconds: float) -> str:
    scale, unit = next(((x, name) for x, name in ((1, "s"), (1e-3, "ms")) if seconds >= 0.9995 * x), (1e-6, "µs"))
    return f"{seconds / scale:.3g} {unit}" if seconds < 999 else f"{seconds:,.0f} s"


def describe_line(line: Line) -> str:
    file, number = line
    return (
        f"{os.path.basename(file)}:{number}  {linecache.getline(file, number).strip()[:80]}".rstrip()
        if number
        else "(no line)"
    )


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


@dataclass(frozen=True, repr=False)
class LaunchEstimate:
    """The estimate of one launch. `Estimate` explains the fields that the two share.

    `registers`, `shared_bytes` and `spill_bytes` are from ptxas, with the launch's dynamic shared memory added.
    `resident_blocks` fit on one multiprocessor, and `limited_by` is what it has no more of: "registers",
    "shared memory", "threads" or "blocks".
    """

    name: str
    seconds: float
    bound: str
    occupancy: float
    utilization: dict[str, float]
    lines: dict[Line, float]
    flops: float
    memory_bytes: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    spill_bytes: int
    resident_blocks: int
    limited_by: str
    _detail: Detail = field(compare=False)

    def __repr__(self) -> str:
        needs = f"{self.registers} registers a thread, {self.shared_bytes:,} bytes of shared memory a block"
        spills = f", {self.spill_bytes:,} bytes spilled" if self.spill_bytes else ""
        busy = sorted(self.utilization.items(), key=lambda item: -item[1])
        rows = [
            f"{self.name}: an estimated {duration(self.seconds)}, bound by {self.bound}",
            f"  {_counted(self.blocks, 'block')} of {_counted(self.threads, 'thread')}; {needs}{spills}",
            f"  occupancy {self.occupancy:.0%}: room for {_counted(self.resident_blocks, 'block')} "
            f"on a multiprocessor, limited by {self.limited_by}",
            "  busy: "
            + (", ".join(f"{name} {share:.0%}" for name, share in busy if share >= _LEAST_SHOWN) or "nothing"),
        ]
        banks = self.utilization.get("shared memory", 0), self.utilization.get("L1", 0)
        if self.bound in ("shared memory", "L1") and max(banks) < busy[0][1]:
            rows.append(f"  shared memory and L1 are one piece of hardware: {sum(banks):.0%} together")
        shown = [line for line, share in self.lines.items() if share >= _LEAST_SHOWN][:_LINES_SHOWN]
        rows += [f"  {self.lines[line]:5.0%}  {describe_line(line)}" for line in sorted(shown)]
        if (rest := 1 - sum(self.lines[line] for line in shown)) >= _LEAST_SHOWN and self.lines:
            rows.append(f"  {rest:5.0%}  {_counted(len(self.lines) - len(shown), 'other line')}, in `.lines`")
        return "\n".join(rows)


@dataclass(frozen=True, repr=False)
class Estimate:
    """How long some launches would take on `gpu`, and why. It comes from a model, and is not a measurement."""

    gpu: str
    launches: tuple[LaunchEstimate, ...]

    @property
    def longest(self) -> LaunchEstimate:
        """The launch that takes the most time."""
        return max(self.launches, key=lambda launch: launch.seconds)

    @property
    def seconds(self) -> float:
        """The time of all the launches, one after another, with none of their arrays in the cache at first."""
        return sum(launch.seconds for launch in self.launches)

    @property
    def bound(self) -> str:
        """What holds back the longest launch: a key of `utilization`, "latency" or "too few blocks"."""
        return self.longest.bound

    @property
    def occupancy(self) -> float:
        """The warps of the longest launch that fit on a multiprocessor, as a fraction of the most that it can hold."""
        return self.longest.occupancy

    @property
    def utilization(self) -> dict[str, float]:
        """The fraction of the longest launch's time for which each resource of the GPU is busy."""
        return self.longest.utilization

    @property
    def flops(self) -> float:
        """The operations on floats or on tensor cores, going by the sampled blocks. A multiply-add is two."""
        return sum(launch.flops for launch in self.launches)

    @property
    def memory_bytes(self) -> float:
        """The bytes that go to and from device memory."""
        return sum(launch.memory_bytes for launch in self.launches)

    @property
    def lines(self) -> dict[Line, float]:
        """The share of the time of each (file, line) of Python, largest first."""
        shares = Counter[Line]()
        for launch in self.launches:
            shares.update({line: share * launch.seconds / self.seconds for line, share in launch.lines.items()})
        return dict(shares.most_common())

    def __repr__(self) -> str:
        total = f"Estimate for the {self.gpu} (not a measurement): {duration(self.seconds)}, bound by {self.bound}"
        if len(self.launches) == 1:
            return "\n".join([total, *repr(self.launches[0]).splitlines()[1:]])
        counts, seconds = Counter(map(repr, self.launches)), {repr(x): x.seconds for x in self.launches}
        longest = sorted(counts, key=lambda text: -counts[text] * seconds[text])[:_LAUNCHES_SHOWN]
        rows = [
            text.replace("\n", f", for each of {count} launches\n", 1) if count > 1 else text
            for text, count in counts.items()
            if text in longest
        ]
        if others := len(self.launches) - sum(counts[text] for text in longest):
            rows.append(f"{others} other launch{'es' * (others > 1)}, in `.launches`")
        return "\n".join([total, *rows])
