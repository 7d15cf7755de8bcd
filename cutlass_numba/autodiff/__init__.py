"""A whole call as a value, and its gradient, for any framework that differentiates or compiles.

`outline` splits a call into a `recipe` and the arrays and numbers that fill it. `launch` runs a recipe, `text` stores
one, and `backward` states its gradient as more recipes, so that it can be differentiated in turn.
"""

from cutlass_numba.autodiff.backward import backward, saving
from cutlass_numba.autodiff.launch import Shortcuts, launch
from cutlass_numba.autodiff.outline import Outline
from cutlass_numba.autodiff.recipe import Library, Recipe

__all__ = ["Library", "Outline", "Recipe", "Shortcuts", "backward", "launch", "saving"]
