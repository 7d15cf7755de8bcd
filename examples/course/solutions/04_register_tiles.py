"""For a given m * n, the m + n loads are fewest in a square."""

import runpy
from pathlib import Path

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
answer = (4, 4)

lesson["check"](answer)
