"""The `Extractor` protocol, with its input and output types."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class ClipJob:
    """A clip to extract. `requested` maps the index of each incomplete backbone to its first missing window."""

    clip: str
    path: Path
    frame_rate: float
    requested: dict[int, int]


@dataclass(frozen=True)
class FeatureRow:
    """The features of window `index`, out of `total`, from the backbone at index `backbone`.

    A clip's rows arrive in window order. `duration` is the clip's, in seconds.
    """

    job: ClipJob
    backbone: int
    index: int
    total: int
    duration: float
    values: np.ndarray


@dataclass(frozen=True)
class ClipFailure:
    """A failed job. `cause` is the error message, and `is_retryable` marks a transient error."""

    job: ClipJob
    cause: str
    is_retryable: bool


class Extractor(Protocol):
    """Computes feature rows from clips with one or more backbones, each identified by its index in the recipe."""

    def run(self, jobs: Sequence[ClipJob]) -> Generator[FeatureRow | ClipFailure]:
        """Yield the requested rows of each job, or its failure."""
        ...

    def get_precision(self, backbone_index: int) -> str:
        """Return the name of the dtype that the backbone at `backbone_index` computes in."""
        ...
