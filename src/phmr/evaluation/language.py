"""Detects text that the default English models would misread."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

from phmr.core.errors import Problem
from phmr.corpus.problems import create_finding
from phmr.corpus.records import Dataset
from phmr.corpus.words import FUNCTION_WORDS, split_words

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# Single lines are too short to classify reliably, so consecutive texts are joined into passages of this many bytes.
_PASSAGE_BYTES = 400
_MAX_PASSAGES = 200
# A passage under this many bytes, or classified with a lower probability, counts as undetermined. Related
# languages share the probability, and names or numbers alone stay under 0.2.
_MIN_PASSAGE_BYTES = 60
_MIN_PROBABILITY = 0.3
# English shows quote other languages, so a table is reported from this fraction of its passages.
_MIN_NON_ENGLISH_FRACTION = 0.1
# "zxx" is the ISO 639 code for text with no linguistic content, such as numbers.
_IGNORED_CODES = ("en", "zxx")
# English prose has about twice this fraction, and related languages such as Dutch about half of it.
_MIN_FUNCTION_WORD_FRACTION = 0.18
_DIGITS = re.compile(r"\d+")


def find_non_english_text(dataset: Dataset) -> list[Problem]:
    """Return one `non-english` finding if a sample of the dialogue, behaviors or options is in other languages."""
    import langcodes  # It loads data files.

    clips = dataset.clips.values()
    texts_by_table = {
        "dialogue": [line.text for clip in clips for line in clip.dialogue],
        "behaviors": [line.text for clip in clips for line in clip.behaviors],
        "questions": [option for question in dataset.questions for option in question.options],
    }
    descriptions = {}
    for table, texts in texts_by_table.items():
        passages = _sample_passages(texts)
        counts = Counter[str]()
        for passage in filterfalse(_has_english_function_words, passages):
            code, probability = _load_identifier().classify(passage)
            if code not in _IGNORED_CODES and probability >= _MIN_PROBABILITY:
                counts[code] += 1
        if counts and counts.total() >= _MIN_NON_ENGLISH_FRACTION * len(passages):
            # The rarest codes tend to be confusions between related languages.
            codes = [code for code, count in counts.most_common(3) if 4 * count >= max(counts.values())]
            names = ", ".join(langcodes.Language.get(code).display_name() for code in codes)
            descriptions[table] = f"{counts.total() / len(passages):.0%} of the {table} ({names})"
    if not descriptions:
        return []
    message = (
        f"text is not in English: about {', '.join(descriptions.values())}. The default text encoders are English; "
        f"give --set model.text_encoder={MULTILINGUAL_ENCODER} --set model.line_encoder={MULTILINGUAL_ENCODER}"
    )
    return [create_finding("non-english", next(iter(descriptions)), message)]


def _has_english_function_words(passage: bytes) -> bool:
    """Return whether `passage` is clearly English. Unusual names can mislead the classifier."""
    words = split_words(passage.decode(errors="ignore"))
    return sum(word in FUNCTION_WORDS for word in words) > _MIN_FUNCTION_WORD_FRACTION * len(words)


@functools.cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _sample_passages(texts: Sequence[str]) -> list[bytes]:
    """Return at most `_MAX_PASSAGES` disjoint, evenly spaced runs of consecutive `texts`, in lower case and UTF-8."""
    passages = []
    index = 0
    for passage_index in range(_MAX_PASSAGES):
        index = max(index, passage_index * len(texts) // _MAX_PASSAGES)
        passage = b""
        while index < len(texts) and len(passage) < _PASSAGE_BYTES:
            passage += f"{_DIGITS.sub('', texts[index]).lower()} ".encode()
            index += 1
        if len(passage) >= _MIN_PASSAGE_BYTES:
            passages.append(passage[: 2 * _PASSAGE_BYTES])
    return passages
