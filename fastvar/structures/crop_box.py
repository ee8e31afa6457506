"""The region of a frame that a clip shows."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CropBox:
    """A box in fractions of the upright frame's width and height. A flipped box has `left` > `right`."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    @property
    def is_flipped(self) -> bool:
        """Whether the crop is mirrored horizontally."""
        return self.left > self.right

    def flip_horizontally(self) -> "CropBox":
        """Return the same region with `left` and `right` swapped."""
        return CropBox(self.right, self.top, self.left, self.bottom)
