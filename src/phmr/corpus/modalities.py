"""A modality is a timed stream of text or of dense feature rows. Any name not in `TEXT_FIELDS` is dense."""

import re
from collections.abc import Iterable

Modality = str
Modalities = tuple[Modality, ...]

# The paper's three, which a model sees by default.
MODALITIES: Modalities = ("dialogue", "video", "behavior")
# Each text modality, and the field of `Clip` and `Scene` that holds its lines.
TEXT_FIELDS = {"dialogue": "dialogue", "behavior": "behaviors"}
# Networks name layers after their modalities, and these attribute names are already in use.
_RESERVED_NAMES = frozenset(
    """
    apply bfloat16 buffers children clear compile cpu cuda double eval float forward half items keys letters matches
    modules norm options parameters people pop positions score shared stream targets times to tokens train training
    traits type update values
    """.split()
)


def is_dense(modality: Modality) -> bool:
    """Return whether `modality` consists of feature rows rather than text."""
    return modality not in TEXT_FIELDS


def validate_modality_name(name: str) -> Modality:
    """Return `name`, or raise `ValueError` if it is reserved or not a lower-case identifier."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in _RESERVED_NAMES:
        raise ValueError(f"{name!r} can't name a modality; use another word in lower case, such as pose")
    return name


def sort_modalities(modalities: Iterable[Modality]) -> Modalities:
    """Sort `modalities`: the paper's three in its order, then the others alphabetically."""
    names = set(modalities)
    return (*(name for name in MODALITIES if name in names), *sorted(names.difference(MODALITIES)))


def format_modalities(modalities: Modalities) -> str:
    """Abbreviate `modalities` for a table, as in D+V+B+A+pose."""
    return "+".join(name[0].upper() if name in (*MODALITIES, "audio") else name for name in modalities)
