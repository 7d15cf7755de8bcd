"""A picture: one or more grids of coloured, labelled cells."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.errors import ConfigError

MOST_LABELS = 2048
WIDEST_INCHES = 13.0


class Grid(NamedTuple):
    """`colours` numbers each cell's colour, with -1 for none. `cell` is a cell's (rows, columns) in elements.

    With `in_fours`, four colours in a row are shades of one hue, as four banks make one access of 16 bytes.
    """

    title: str
    colours: np.ndarray
    labels: Any = None
    axes: tuple[str, str] = ("row", "column")
    cell: tuple[int, int] = (1, 1)
    in_fours: bool = False


def _palette(colours: np.ndarray) -> np.ndarray:
    """32 light colours, of which neighbours differ in hue."""
    from matplotlib.colors import hsv_to_rgb

    hue, shade = (colours * 3 % 8 + colours // 8 % 4 / 12) / 8, colours // 8 % 4
    rgb = hsv_to_rgb(np.stack([hue, 0.22 + 0.13 * shade, 1 - 0.04 * shade], axis=-1))
    return np.where(colours[..., None] < 0, 0.94, rgb)


class Picture:
    """`grids` are drawn one above the other."""

    def __init__(self, title: str, grids: list[Grid]) -> None:
        self.title, self.grids = title, grids

    def __repr__(self) -> str:
        return f"<Picture: {self.title}>"

    def figure(self) -> Any:
        """A new Matplotlib figure."""
        from matplotlib.figure import Figure

        sizes = [self._inches(grid) for grid in self.grids]
        width = max(
            6.0, 0.095 * len(self.title), *(0.085 * len(grid.title) for grid in self.grids), *(w + 1 for w, _ in sizes)
        )
        figure = Figure(figsize=(width, 0.5 + sum(height + 1 for _, height in sizes)), layout="constrained")
        figure.suptitle(self.title, fontsize=11, fontweight="bold")
        rows = figure.subplots(len(sizes), squeeze=False, height_ratios=[height for _, height in sizes])
        for (axes,), grid, size in zip(rows, self.grids, sizes, strict=True):
            self._draw(axes, grid, size)
        return figure

    @staticmethod
    def _inches(grid: Grid) -> tuple[float, float]:
        (rows, columns), is_labelled = grid.colours.shape, grid.labels is not None and grid.colours.size <= MOST_LABELS
        letters = max(len(str(x)) for x in np.ravel(grid.labels)) if is_labelled else 0
        return min(WIDEST_INCHES, columns * (0.12 + 0.07 * letters)), min(
            WIDEST_INCHES, max(0.4, rows * (0.22 if letters else 0.12))
        )

    @staticmethod
    def _draw(axes: Any, grid: Grid, inches: tuple[float, float]) -> None:
        from matplotlib.ticker import MultipleLocator

        (rows, columns), (down, across) = grid.colours.shape, grid.cell
        edges = np.arange(columns + 1) * across, np.arange(rows + 1) * down
        is_small = grid.colours.size <= MOST_LABELS
        axes.pcolormesh(
            *edges,
            _palette(grid.colours // 4 + grid.colours % 4 * 8 if grid.in_fours else grid.colours),
            edgecolors="white" if is_small else "face",
            linewidth=0.5,
            rasterized=not is_small,
        )
        axes.set(xlabel=grid.axes[1], ylabel=grid.axes[0], ylim=(rows * down, 0))
        axes.set_box_aspect(inches[1] / inches[0])
        axes.set_title(grid.title, fontsize=10)
        axes.tick_params(labelsize=8)
        for axis, count, step, length in (axes.xaxis, columns, across, inches[0]), (axes.yaxis, rows, down, inches[1]):
            axis.set_major_locator(MultipleLocator(step << int(count / length / 2).bit_length()))
        if grid.labels is not None and is_small:
            letters = max(len(str(x)) for x in np.ravel(grid.labels))
            size = min(7.5, 105 * inches[0] / columns / max(1, letters), 55 * inches[1] / rows)
            for (row, column), label in np.ndenumerate(grid.labels):
                axes.text(
                    (column + 0.5) * across,
                    (row + 0.5) * down,
                    str(label),
                    ha="center",
                    va="center",
                    fontsize=size,
                    in_layout=False,
                )

    def _rendered(self, kind: str) -> bytes:
        import matplotlib

        buffer = io.BytesIO()
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cutlass_numba"}):
            self.figure().savefig(buffer, format=kind, dpi=110, metadata={"Date": None} if kind == "svg" else None)
        return buffer.getvalue()

    def _repr_svg_(self) -> str:
        return self._rendered("svg").decode()

    def _repr_png_(self) -> bytes:
        return self._rendered("png")

    def save(self, path: str | Path) -> Path:
        """Writes an SVG or a PNG file, as its name says."""
        path = Path(path)
        if path.suffix.lower() not in (".svg", ".png"):
            raise ConfigError(f"{path} must end in .svg or .png")
        path.write_bytes(self._rendered(path.suffix.lower()[1:]))
        return path
