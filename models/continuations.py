"""Scores options as continuations of a prompt with a generative model, in one pass each or with the prompt shared."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# An option's per-token log-probabilities (L,), and its mean last hidden state (H,).
Continuation = tuple[np.ndarray, np.ndarray]

# The relative difference between two forward passes that rounding alone can cause.
_RELATIVE_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# The config fields with which transformers limits the attention span. An explicit attention mask overrides them.
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size")
# The probe uses low token ids, since image and audio tokens are at the end of a vocabulary.
_PROBE_VOCABULARY_SIZE = 1000
_IGNORED_LABEL = -100


def score_separately(network: Any, prompt: list[int], options: Sequence[list[int]]) -> list[Continuation]:
    """Score each of `options` after `prompt` in a separate, standard forward pass."""
    continuations = []
    for option in options:
        ids = torch.tensor(prompt + option, device=network.device)
        # A network that doesn't support `logits_to_keep` returns the logits of every token.
        output = network(ids[None], logits_to_keep=len(option) + 1, output_hidden_states=True, use_cache=False)
        log_probabilities = _gather_log_probabilities(output.logits[0, -len(option) - 1 : -1], ids[len(prompt) :])
        states = output.hidden_states[-1][0, len(prompt) :].float().cpu().numpy()
        continuations.append((log_probabilities, states.mean(0)))
    return continuations


def _build_prefix_tree(
    prompt: list[int], options: Sequence[list[int]]
) -> tuple[list[int], list[int], list[np.ndarray]]:
    """Return each node's token id, each node's parent index (-1 for the root), and each option's node indices."""
    tokens = list(prompt)
    parents = list(range(-1, len(prompt) - 1))
    children: dict[tuple[int, int], int] = {}
    paths = []
    for option in options:
        node = len(prompt) - 1
        path = []
        for token in option:
            if (node, token) not in children:
                children[node, token] = len(tokens)
                tokens.append(token)
                parents.append(node)
            node = children[node, token]
            path.append(node)
        paths.append(np.array(path))
    return tokens, parents, paths


def score_as_tree(network: Any, prompt: list[int], options: Sequence[list[int]]) -> list[Continuation]:
    """Score all `options` in one pass over their prefix tree, in which a token attends to itself and its ancestors."""
    tokens, parents, paths = _build_prefix_tree(prompt, options)
    ancestor_mask = np.eye(len(tokens), dtype=bool)
    for node in range(1, len(tokens)):
        ancestor_mask[node] |= ancestor_mask[parents[node]]
    ids = torch.tensor(tokens, device=network.device)
    attention_mask = torch.from_numpy(ancestor_mask).to(network.device)
    # The logits must come from the network's forward pass, since some architectures scale or cap them.
    output = network(
        ids[None],
        attention_mask=attention_mask[None, None],
        position_ids=attention_mask.sum(1)[None] - 1,
        logits_to_keep=torch.tensor(parents[len(prompt) :], device=network.device),
        output_hidden_states=True,
        use_cache=False,
    )
    log_probabilities = _gather_log_probabilities(output.logits[0], ids[len(prompt) :])
    states = output.hidden_states[-1][0].float().cpu().numpy()
    return [(log_probabilities[path - len(prompt)], states[path].mean(0)) for path in paths]


def score_with_prefix_cache(
    network: Any, inputs: Mapping[str, Tensor], options: Sequence[list[int]], *, stepwise: bool
) -> list[np.ndarray]:
    """Return each option's token log-probabilities, from a copy of the key-value cache of the prompt's `inputs`.

    With `stepwise`, tokens are fed singly as in generation, which is all that some recurrent layers' caches support.
    """
    prefix = network(**inputs, use_cache=True, logits_to_keep=1)
    log_probabilities = []
    for option in options:
        ids = torch.tensor(option, device=network.device)
        cache = copy.deepcopy(prefix.cache)
        logits = [prefix.logits[0, -1:]]
        if len(option) > 1:
            for chunk in ids[:-1].split(1 if stepwise else len(option)):
                logits.append(network(input_ids=chunk[None], cache=cache, use_cache=True).logits[0])
        log_probabilities.append(_gather_log_probabilities(torch.cat(logits), ids))
    return log_probabilities


def score_with_decoder(network: Any, prompt: list[int], options: Sequence[list[int]]) -> list[np.ndarray]:
    """Return each option's token log-probabilities under an encoder-decoder `network`, which encodes `prompt` once."""
    encoded = network.get_encoder()(input_ids=torch.tensor([prompt], device=network.device))
    encoded.last_hidden_state = encoded.last_hidden_state.expand(len(options), -1, -1)
    targets = [torch.tensor(option, device=network.device) for option in options]
    # The network shifts `labels` to get the decoder's input. Causal attention keeps the padding from affecting it.
    labels = pad_sequence(targets, batch_first=True, padding_value=_IGNORED_LABEL)
    logits = network(encoder_outputs=encoded, labels=labels, use_cache=False).logits
    return [_gather_log_probabilities(row[: len(target)], target) for row, target in zip(logits, targets)]


@torch.inference_mode()
def find_tree_token_limit(network: Any) -> float:
    """Return the maximum token count of a prompt plus one option at which `score_as_tree` equals `score_separately`.

    The limit is 0 if `network` doesn't support a tree mask, and infinite if it has no attention window.
    """
    config = network.config.get_text_config()
    token_ids = np.random.default_rng(0).permutation(min(config.vocab_size, _PROBE_VOCABULARY_SIZE))
    tokens = np.resize(token_ids, 80).tolist()
    prompt = tokens[:8]
    option = tokens[8:24]
    # A long distractor moves the option's index far from its position id, which detects a network that ignores the id.
    distractor = tokens[24:]
    (expected,) = score_separately(network, prompt, [option])
    try:
        actual = score_as_tree(network, prompt, [distractor, option])[1]
        with_other_distractor = score_as_tree(network, prompt, [distractor[::-1], option])[1]
    except Exception:  # The exception type for an unsupported mask depends on the architecture.
        return 0
    # Both trees have the same shape and so the same rounding: any difference comes from the distractor.
    is_isolated = all(map(np.array_equal, actual, with_other_distractor))
    tolerance = _RELATIVE_TOLERANCES[network.dtype]
    is_close = all(
        np.linalg.norm(values - reference) <= tolerance * np.linalg.norm(reference)
        for values, reference in zip(actual, expected)
    )
    if not (is_isolated and is_close):
        return 0
    return min(getattr(config, name, None) or math.inf for name in _WINDOW_SETTINGS)


def _gather_log_probabilities(logits: Tensor, tokens: Tensor) -> np.ndarray:
    """Return the log-probabilities (L,) of `tokens` (L,) under `logits` (L, vocabulary)."""
    return logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0].cpu().numpy()
