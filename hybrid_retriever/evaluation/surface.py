"""The keyword leg's score over k1 and b, and its plot."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hybrid_retriever.documents import Array
from hybrid_retriever.errors import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NARROWEST_SCALE = 0.05  # a flat surface must look flat


class Surface(NamedTuple):
    k1: list[float]
    b: list[float]
    scores: Array  # a row for each k1, and a column for each b

    def plot(self, measure: str, current: tuple[float, float], axes: "Axes | None") -> "Figure":
        if axes is None:
            axes = new_figure().add_subplot()
        top = self.scores.max()
        bottom = min(self.scores.min(), top - NARROWEST_SCALE)
        axes.imshow(self.scores, "Blues", vmin=bottom, vmax=top, origin="lower", aspect="auto")
        for (row, column), score in np.ndenumerate(self.scores):
            is_current = (self.k1[row], self.b[column]) == current
            axes.text(
                column,
                row,
                f"{score:.3f}" + ("\ncurrent" if is_current else ""),
                color="white" if score > 0.6 * top + 0.4 * bottom else "black",
                fontweight="bold" if score == top else "normal",
                ha="center",
                va="center",
            )
        axes.set_xticks(range(len(self.b)), [f"{b:g}" for b in self.b])
        axes.set_yticks(range(len(self.k1)), [f"{k1:g}" for k1 in self.k1])
        axes.set_xlabel("b (length normalisation)")
        axes.set_ylabel("k1 (term saturation)")
        axes.set_title(f"{measure} of the keyword leg, on all queries")
        return axes.figure.figure  # the whole figure, even if the axes are in a part of it


def new_figure() -> "Figure":
    with needs_extra("plot"):
        from matplotlib import pyplot
    figure = pyplot.figure(figsize=(6, 4), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice: as open, and as the cell's value
    return figure
