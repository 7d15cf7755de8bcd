"""Counts a launch's work, refuses too much, and shows progress on a long run."""

import time
from typing import Any

from cutlass_numba.emulator.errors import LimitError

# About ten minutes of work, in warp-level instructions.
DEFAULT_MAX_INSTRUCTIONS = 3_000_000_000
# A matrix instruction counts once for every so many multiply-adds that a warp does in it.
MULTIPLY_ADDS_PER_INSTRUCTION = 256

# A step costs microseconds however few warps take it, so ten minutes is also this many steps.
_DEFAULT_MAX_STEPS = 200_000_000
_STEPS_BETWEEN_CHECKS = 2000
_QUIET_SECONDS = 3.0


class Budget:
    """`instructions` counts each warp; `steps` counts an instruction once for the whole wave."""

    def __init__(self, limit: int | None, blocks: int) -> None:
        self.limit = limit
        self.blocks = blocks
        self.blocks_done = 0
        self.instructions = 0
        self.steps = 0
        self.next_check = 0
        self.started = time.monotonic()
        self.bar: Any = None

    def check(self) -> None:
        """Called by the scheduler once `steps` passes `next_check`."""
        self.next_check = self.steps + _STEPS_BETWEEN_CHECKS
        self.refuse_over(1, "has executed")
        if time.monotonic() - self.started > _QUIET_SECONDS:
            self.show()

    def finish_wave(self, blocks: int) -> None:
        self.blocks_done += blocks
        self.refuse_over(1, "has executed")
        self.refuse_over(self.blocks / self.blocks_done, f"would, going by its first {self.blocks_done} blocks, need")

    def refuse_over(self, scale: float, verb: str) -> None:
        limit = DEFAULT_MAX_INSTRUCTIONS if self.limit is None else self.limit
        if self.instructions * scale > limit:
            amount = f"{round(self.instructions * scale):,} warp instructions, and the limit is {limit:,}"
        elif self.limit is None and self.steps * scale > _DEFAULT_MAX_STEPS:
            amount = f"{round(self.steps * scale):,} instructions one after another, more than ten minutes' work"
        else:
            return
        raise LimitError(
            f"the kernel {verb} {amount}. Use a smaller problem or a GPU, or raise the emulator's limit: "
            "`with cn.options(max_instructions=...)`"
        )

    def show(self) -> None:
        if self.bar is None:
            from rich.console import Console
            from rich.progress import Progress, TextColumn, TimeElapsedColumn

            console = Console(stderr=True)
            self.bar = Progress(
                *Progress.get_default_columns(),
                TimeElapsedColumn(),
                TextColumn("{task.fields[instructions]:,} instructions"),
                console=console,
                transient=True,
                redirect_stdout=False,
                disable=not (console.is_terminal or console.is_jupyter),
            )
            self.bar.add_task("Emulating the GPU", total=None, instructions=0)
            self.bar.start()
        # Until a wave has finished there is nothing to measure against, and the bar only pulses.
        total = self.blocks if self.blocks_done else None
        self.bar.update(self.bar.task_ids[0], total=total, completed=self.blocks_done, instructions=self.instructions)

    def close(self) -> None:
        if self.bar is not None and not self.bar.disable:
            self.bar.stop()
