"""The lines of a PDF's page, and where they are."""

from dataclasses import dataclass
from typing import NamedTuple

DESCENT = 0.2  # the share of the size of type that is below the baseline


class Box(NamedTuple):
    """In points, turned so that the page's text is upright."""

    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def baseline(self) -> float:
        return self.bottom + DESCENT * self.height

    def gap_to(self, other: "Box") -> float:
        """Sideways. It is negative where one is over the other."""
        return max(other.left - self.right, self.left - other.right)

    def is_level_with(self, other: "Box") -> bool:
        shared = min(self.top, other.top) - max(self.bottom, other.bottom)
        return shared > 0.4 * min(self.height, other.height)

    def union(self, other: "Box") -> "Box":
        left, bottom = min(self.left, other.left), min(self.bottom, other.bottom)
        return Box(left, bottom, max(self.right, other.right), max(self.top, other.top))


class Style(NamedTuple):
    """Styles sort by prominence."""

    size: float
    bold: bool = False


NO_STYLE = Style(0)  # of a value that was filled in


class Piece(NamedTuple):
    """Text with no wide gap in it: a whole line, or a cell."""

    text: str
    box: Box


@dataclass(eq=False)
class Line:
    pieces: list[Piece]
    box: Box
    style: Style

    def __post_init__(self) -> None:
        self.text = " ".join([piece.text for piece in self.pieces])
