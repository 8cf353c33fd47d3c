"""Length, mention and speaker statistics. Nothing here is fitted, so the features are valid for any split.

K is the number of options.
"""

from collections.abc import Sequence

import numpy as np

from phmr.corpus.hiding import Scene
from phmr.corpus.records import Line, Question
from phmr.corpus.vocabulary import Lexicon
from phmr.features.text.decay import compute_decay_weights, compute_distances

# The time constants for a character's occurrence: short range, and effectively no decay.
_OCCURRENCE_DECAY_SECONDS = (10, 1000)
# The distance in seconds assigned to a character with no occurrence.
_ABSENT_DISTANCE = 1e6
# Added to the total weight of a speaker's lines, so that the mean embedding of a few short lines stays near zero.
_WEIGHT_SMOOTHING = 3


def compute_length_features(options: Sequence[str]) -> np.ndarray:
    """Return (K, 3): each option's log length, its length in characters, and whether it is the longest."""
    lengths = np.array([len(option) for option in options])
    return np.stack([np.log(lengths), lengths, lengths == lengths.max()], 1)


def compute_mention_features(question: Question, scene: Scene, lexicon: Lexicon) -> np.ndarray:
    """Return (K, 7): whether an option names characters that not all options name, and their proximity to the span.

    Proximity is the decay weight of a character's nearest utterance, mention in dialogue, and mention in a behavior.
    """
    option_characters = [set(lexicon.find_characters(option, question.clip)) for option in question.options]
    shared_characters = set.intersection(*option_characters)

    def list_mentions(lines: Sequence[Line]) -> list[tuple[str, Line]]:
        return [(name, line) for line in lines for name in lexicon.find_characters(line.text, scene.clip)]

    utterances = [(lexicon.casts.find_character(scene.clip, line.speaker), line) for line in scene.dialogue]
    occurrence_lists = (utterances, list_mentions(scene.dialogue), list_mentions(scene.behaviors))

    def compute_nearest_distances(character: str) -> list[float]:
        distances = []
        for occurrences in occurrence_lists:
            lines = [line for name, line in occurrences if name == character]
            distances.append(compute_distances(lines, scene).min(initial=_ABSENT_DISTANCE))
        return distances

    features = np.zeros((len(option_characters), 1 + len(occurrence_lists) * len(_OCCURRENCE_DECAY_SECONDS)))
    for row, characters in zip(features, option_characters):
        distinctive_characters = sorted(characters - shared_characters)
        if distinctive_characters:
            distances = np.array([compute_nearest_distances(name) for name in distinctive_characters])
            row[0] = 1
            row[1:] = compute_decay_weights(distances, _OCCURRENCE_DECAY_SECONDS).mean(1).ravel()
    return features


def summarize_speaker(
    lines: Sequence[Line], anonymized_texts: Sequence[str], embeddings: np.ndarray, speaker_name: str
) -> list[np.ndarray]:
    """Return five feature blocks: speech statistics, and mean embeddings of the speaker's lines and of the others'.

    Each row of `embeddings` concatenates two layers, and each layer's mean is a separate block.
    """
    word_counts = np.array([max(1, len(text.split())) for text in anonymized_texts])
    is_speaker = np.array([line.speaker == speaker_name for line in lines])
    speaker_word_counts = word_counts[is_speaker]
    other_word_counts = word_counts[~is_speaker]
    count_statistics = [
        len(speaker_word_counts),
        speaker_word_counts.mean(),
        speaker_word_counts.max(),
        1 + other_word_counts.sum() / (1 + len(other_word_counts)),
    ]
    character_count = sum(len(text) for text, is_selected in zip(anonymized_texts, is_speaker) if is_selected)
    mean_word_length = character_count / speaker_word_counts.sum()
    word_fraction = speaker_word_counts.sum() / word_counts.sum()
    speaker_count = len({line.speaker for line in lines})
    blocks = [np.array([*np.log(count_statistics), is_speaker.mean(), word_fraction, mean_word_length, speaker_count])]
    for mask in (is_speaker, ~is_speaker):
        weights = word_counts**0.5 * mask
        blocks += np.split(weights @ embeddings.astype(np.float32) / (weights.sum() + _WEIGHT_SMOOTHING), 2)
    return blocks
