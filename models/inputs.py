"""The inputs of the networks. In every mask, True marks a valid item and False marks padding.

Dimensions:
    B: examples in a batch
    K: options of a question
    L: tokens of an option
    N: merged tokens of all options
    T: steps of a stream
    P: people in a question's cast
    A: axes of the trait scheme
"""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from phmr.corpus.example import Example
from phmr.corpus.modalities import Modalities, Modality

# The maximum token count of a line. An option has up to twice as many tokens.
POSITIONS = 96
# Bucket boundaries for the seconds between a line and the masked span. Each bucket, on each side, has an embedding.
TIME_BANDS = (1.5, 4, 8, 16, 32)
TIMES = 2 * (len(TIME_BANDS) + 1)
# The number of distinct values of `Steps.mark`.
MARKS = 4


@dataclass(frozen=True)
class Steps:
    """A batch of padded sequences. Every field has the same shape.

    Attributes:
        value: The token id, or the row index in a dense modality.
        position: The token's index within its line.
        time: The index of the time bucket; see `TIME_BANDS`.
        mark: For an option's token, its word-match category. For people, 1 marks the question's target person.
        line: The line's index within the scene.
        mask: True for valid steps and False for padding.
    """

    value: Tensor
    position: Tensor
    time: Tensor
    mark: Tensor
    line: Tensor
    mask: Tensor


@dataclass(frozen=True)
class People(Steps):
    """A question's cast, as steps of shape (B, P, 2): each person's tag token, and their type token if there is one.

    `traits` (B, P, A) ranges from -1 to 1, is positive towards an axis's first letter, and is 0 for unknown traits.
    """

    traits: Tensor


@dataclass(frozen=True)
class Batch:
    """A batch of encoded examples.

    Attributes:
        streams: The context steps (B, T) of each modality.
        options: The option tokens (B, K, L).
        merged: The tokens of all options (B, N), with a token that several have at one position stored once. Bit k
            of its `line` is set for a token of option k. Options often share a prefix, so N is far below K * L.
        people: The cast, or None without personality.
        dense: The feature rows (B, T, width) of each dense modality, aligned with its stream.
        evidence: Blocks (B, K, width) of option features from frozen pretrained models.
        examples: Each question as text and arrays, for a reasoner with `reads = "examples"`.
        cache_directory: With `examples`, the workspace's directory for cached outputs of language models.
        is_ad_hoc: Whether the `examples` are unlikely to recur, as in `Model.ask`.
    """

    streams: dict[Modality, Steps]
    options: Steps | None = None
    merged: Steps | None = None
    people: People | None = None
    dense: dict[Modality, Tensor] = field(default_factory=dict)
    evidence: tuple[Tensor, ...] = ()
    examples: tuple[Example, ...] = ()
    cache_directory: Path | None = None
    is_ad_hoc: bool = False


@dataclass(frozen=True)
class Sizes:
    """The input dimensions that a network is built for.

    Attributes:
        vocabulary: The vocabulary size.
        modalities: The modalities of `Batch.streams`.
        dense: The feature width of each dense modality.
        evidence: The width of each block of option features.
        traits: The number of axes of the trait scheme.
        has_type_tokens: Whether each personality type has a token.
        own_tags: The ids of the tag tokens that identify the same character in every split.
    """

    vocabulary: int
    modalities: Modalities
    dense: dict[Modality, int] = field(default_factory=dict)
    evidence: tuple[int, ...] = ()
    traits: int = 4
    has_type_tokens: bool = True
    own_tags: tuple[int, ...] = ()
