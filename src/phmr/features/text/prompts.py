"""The `likelihood` and `state` option features, from a language model that scores each option after a prompt.

K is the number of options, and H the language model's hidden size. Prompts are cache keys, so they must not change.
"""

from collections.abc import Sequence

import numpy as np

from phmr.core.text import detokenize_text
from phmr.corpus.hiding import Scene
from phmr.features.text.decay import compute_distances
from phmr.models.continuations import Continuation

# The character budget for the lines in a prompt. The nearest line is included even if it exceeds this.
_MAX_PROMPT_CHARACTERS = 1000
# A stored row starts with this many token log-probabilities.
_MAX_OPTION_TOKENS = 128
# No log-probability is positive, so this marks padding.
_PADDING_VALUE = 1
# A larger gain in a token's log-probability suggests that the scene contains that exact word.
_STRONG_GAIN = 2


def build_prompt(scene: Scene | None) -> str:
    """Build the prompt that precedes each option. If `scene` is None, it has no context."""
    script = _format_script(scene) if scene and (scene.dialogue or scene.behaviors) else ""
    paragraphs = ("A scene from a TV show, with one moment missing.", script, "What happens in the missing moment:")
    return "\n\n".join(filter(None, paragraphs))


def _format_script(scene: Scene) -> str:
    """Format the lines nearest the masked span in time order, with a placeholder for the span."""
    lines = [*scene.dialogue, *scene.behaviors]
    texts = []
    for line in scene.dialogue:
        speaker_label = f"{line.speaker}: " if line.speaker else ""
        texts.append(speaker_label + detokenize_text(line.text))
    texts += [f"({detokenize_text(line.text)})" for line in scene.behaviors]

    nearest_first = np.argsort(compute_distances(lines, scene), kind="stable")
    cumulative_lengths = np.cumsum([len(texts[index]) for index in nearest_first])
    line_count = max(1, np.searchsorted(cumulative_lengths, _MAX_PROMPT_CHARACTERS, "right"))
    # The index -1 sorts the placeholder before any line with the same start time.
    entries = [(scene.start, -1, "[missing moment]")]
    entries += [(lines[index].start, index, texts[index]) for index in nearest_first[:line_count]]
    return "\n".join(text for _, _, text in sorted(entries))


def pack_continuations(continuations: Sequence[Continuation]) -> np.ndarray:
    """Return (K, 128 + H) for the store: each option's padded token log-probabilities, then its hidden state."""
    rows = []
    for log_probabilities, hidden_state in continuations:
        padding = (0, _MAX_OPTION_TOKENS - len(log_probabilities))
        rows.append(np.append(np.pad(log_probabilities, padding, constant_values=_PADDING_VALUE), hidden_state))
    return np.array(rows)


def get_hidden_states(packed: np.ndarray) -> np.ndarray:
    """Return each option's last-layer hidden state (K, H) from the output of `pack_continuations`."""
    return packed[:, _MAX_OPTION_TOKENS:]


def compute_likelihood_features(with_context: np.ndarray, without_context: np.ndarray) -> np.ndarray:
    """Return (K, 9): statistics of each option's prior log-probabilities, and of their gains from the context.

    Both arguments are outputs of `pack_continuations`.
    """
    prior = without_context[:, :_MAX_OPTION_TOKENS].astype(np.float32)
    conditional = with_context[:, :_MAX_OPTION_TOKENS].astype(np.float32)
    is_valid = prior < _PADDING_VALUE
    gain = (conditional - prior) * is_valid
    prior = prior * is_valid
    token_counts = is_valid.sum(1)
    prior_features = [prior.sum(1), prior.sum(1) / token_counts, prior.min(1), token_counts]
    gain_features = [gain.sum(1), gain.clip(0).sum(1), (gain - _STRONG_GAIN).clip(0).sum(1), gain.max(1), gain.min(1)]
    return np.stack(prior_features + gain_features, 1)
