"""At the wait, stages - 1 groups have been started and not used, and only the oldest is needed."""

import runpy
from pathlib import Path

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
answer = 5 - 2

lesson["check"](answer)
