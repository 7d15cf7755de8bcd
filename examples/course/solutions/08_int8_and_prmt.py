"""From a0 a1 c0 c1 and b0 b1 d0 d1, the bytes 0 4 2 6 give a0 b0 c0 d0, and 1 5 3 7 give the next column."""

import runpy
from pathlib import Path

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
answer = (0x6240, 0x7351)

lesson["check"](answer)
