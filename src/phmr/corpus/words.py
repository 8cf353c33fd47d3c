"""Split text into words and stems for comparison, in scripts with and without spaces."""

import re

# Thai, Lao, Myanmar, Khmer, kana and Chinese characters, as the inside of a character class. They have no spaces.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f"
FUNCTION_WORDS = frozenset(
    """
    a an and are as at be been but by for from had has have he her hers him his in into is it its of off on onto
    or out over s she that the their them then they this to up was were what when while who with
    """.split()
)
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")
_STEM_LENGTH = 4


def split_words(text: str) -> list[str]:
    """Split `text` into case-folded words. In a script without spaces, each character is a word."""
    return _WORD.findall(text.casefold())


def extract_stems(text: str) -> frozenset[str]:
    """Return the first `_STEM_LENGTH` letters of each content word of `text`."""
    return frozenset(word[:_STEM_LENGTH] for word in split_words(text) if word not in FUNCTION_WORDS)


def compute_stem_overlap(first: frozenset[str], second: frozenset[str]) -> float:
    """Return the overlap coefficient: the fraction of the smaller set of stems that is also in the other."""
    if not first or not second:
        return float(first == second)
    return len(first & second) / min(len(first), len(second))


def join_padded_words(text: str) -> str:
    """Join the words of `text` with a space on each side, so that a substring test matches whole words."""
    return f" {' '.join(split_words(text))} "
