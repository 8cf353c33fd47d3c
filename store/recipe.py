"""The provenance of a feature table, and the time window of each row."""

import math

import numpy as np
from pydantic import Field

from phmr.core.settings import FrozenModel

# The default seconds per feature row.
WINDOW = 1.5


class Part(FrozenModel):
    """One backbone's `width` columns. `key` hashes its preprocessing and weights, and `label` is its display name."""

    key: str
    label: str
    width: int = Field(gt=0)


class Recipe(FrozenModel):
    """The backbones and timing of a feature table.

    `step` is the seconds per row. A clip with more than `max_rows` rows was resampled to `max_rows`.
    """

    parts: tuple[Part, ...] = Field(min_length=1)
    step: float = Field(default=WINDOW, gt=0)
    max_rows: int | None = None

    @property
    def width(self) -> int:
        """The total column count of `parts`."""
        return sum(part.width for part in self.parts)

    def __str__(self) -> str:
        return " + ".join(part.label for part in self.parts)


def count_windows(duration: float) -> int:
    """Count the windows in `duration` seconds. A last one under 1 ms is ignored, since containers round to 1 ms."""
    return max(1, math.ceil((duration - 1e-3) / WINDOW))


def compute_window_times(first_row: int, row_count: int, step: float, duration: float | None) -> np.ndarray:
    """Return the start and end in seconds of `row_count` rows from `first_row`, with shape (row_count, 2)."""
    edges = np.round(np.arange(first_row, first_row + row_count + 1) * step, 6)
    return np.stack([edges[:-1], np.minimum(edges[1:], duration or math.inf)], axis=1)
