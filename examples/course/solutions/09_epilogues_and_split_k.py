"""The function is not linear, so it must run once, on the whole sum."""

import runpy
from pathlib import Path

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
answer = {"product": lesson["unchanged"], "add_up": lesson["shifted_relu"]}

lesson["check"](answer)
