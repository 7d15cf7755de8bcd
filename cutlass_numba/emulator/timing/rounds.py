"""How long the busiest multiprocessor takes. It runs some rounds of blocks, and the rest go at the same pace."""

from collections import Counter
from typing import NamedTuple

from cutlass_numba.emulator.timing.costs import Costs
from cutlass_numba.emulator.timing.figures import Figures
from cutlass_numba.emulator.timing.sampling import Sample
from cutlass_numba.emulator.timing.scripts import Script, script_of
from cutlass_numba.emulator.timing.segments import Segment, Segments
from cutlass_numba.emulator.timing.simulation import Multiprocessor

_WANTED_EVENTS, _WANTED_ROUNDS = 30_000, 12
_GOLDEN = 0.6180339887  # steps of this fraction spread any number of choices evenly
_MANY_PHASES = 16  # a block with fewer ends too soon to keep in step with another


class Run(NamedTuple):
    cycles: float
    multiprocessor: Multiprocessor


def _weight(segment: Segment, figures: Figures) -> float:
    """Roughly how long it takes, to compare the work that was simulated with all that there is."""
    waits = (x for x in segment.transfers if x.signal is segment)
    return segment.alone + sum(figures.l2_latency * (1 - x.avoids_l2) for x in waits)


def _script_weight(script: Script, figures: Figures) -> float:
    counts = [(len(crew.warps), Counter(x for x in crew.steps if type(x) is Segment)) for crew in script.crews]
    return sum(warps * count * _weight(x, figures) for warps, own in counts for x, count in own.items()) + 1


def simulated(sample: Sample, costs: Costs) -> Run:
    room, geometry, figures = sample.room, sample.geometry, costs.figures
    segments = Segments([block for block in sample.blocks if block in sample.warps_in], costs, sample.load_rounds)
    scripts = [script_of(sample, block, segments) for block in range(0, geometry.blocks, geometry.cluster_blocks)]
    weights = {id(script): _script_weight(script, figures) for script in scripts}
    scripts.sort(key=lambda script: -weights[id(script)])
    rounds = min(max(_WANTED_EVENTS // (room.resident * scripts[0].length + 1), 1), _WANTED_ROUNDS)
    whole = min(rounds, room.in_turn // room.resident) * room.resident
    # The heaviest first, and then a fair mixture.
    chosen = [scripts[int(x * _GOLDEN % 1 * len(scripts))] for x in range(whole + room.in_turn % room.resident)]
    usual_weight, chosen_weight = (sum(weights[id(x)] for x in own) / len(own) for own in (scripts, chosen))
    others_work = min(usual_weight / chosen_weight, 1)
    multiprocessor = Multiprocessor(costs, chosen, room.resident, geometry.block_warps, others_work)
    multiprocessor.run()

    cycles = multiprocessor.end
    if len(multiprocessor.ends) < len(chosen):
        cycles *= sum(script.length for script in chosen) / multiprocessor.steps_done * room.in_turn / len(chosen)
    elif len(chosen) < room.in_turn:
        cycles += (room.in_turn - len(chosen)) * _pace(multiprocessor, whole, room.resident)
        cycles *= usual_weight / chosen_weight
    if room.resident > 1 and len(scripts[0].arrivals) >= _MANY_PHASES:
        # Blocks that start together tend to stay so, and then hide none of each other's waits. Fewer do so more often.
        in_step = _in_step(sample, costs, scripts[0]) * usual_weight / weights[id(scripts[0])]
        cycles += max(in_step - cycles, 0) / room.resident
    if sample.has_leapt:
        pieces = [(x, warps) for block, warps in sample.warps_in.items() for x in segments[block] if type(x) is Segment]
        everything = sum(warps * _weight(x, figures) for x, warps in pieces) / geometry.cluster_blocks
        cycles *= everything / sum(weights.values())
    return Run(cycles, multiprocessor)


def _in_step(sample: Sample, costs: Costs, script: Script) -> float:
    """The cycles of all the rounds, if each is full and its blocks do everything at the same moment."""
    room = sample.room
    multiprocessor = Multiprocessor(costs, [script], 1, sample.geometry.block_warps, 1, in_step=room.resident)
    multiprocessor.run()
    return multiprocessor.end * script.length / max(multiprocessor.steps_done, 1) * -(-room.in_turn // room.resident)


def _pace(multiprocessor: Multiprocessor, blocks: int, resident: int) -> float:
    """The cycles from one block's end to the next, once the first round is over and before the last begins."""
    ends = multiprocessor.ends
    if blocks < 3 * resident:
        return multiprocessor.end / len(ends)
    steady = (sum(ends[blocks - 2 * resident : blocks - resident]) - sum(ends[:resident])) / resident
    queued = max(multiprocessor.memory_busy, multiprocessor.l2_busy) / len(ends)
    return max(steady / (blocks - 2 * resident), queued)
