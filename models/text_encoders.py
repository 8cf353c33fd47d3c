"""Frozen pretrained text models, loaded by directory or by Hugging Face name, which may end in `@revision`.

In half precision, a result can depend on the shape of its batch. Here the batch shape depends only on the text itself,
so the other texts in a call, such as lines in a masked span, can't affect its result.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, permutations
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from phmr.core.devices import CORE_COUNT, get_device_lock, limit_threads, select_inference_dtype
from phmr.core.onednn import pack_linear_layers
from phmr.core.text import detokenize_text
from phmr.models.continuations import Continuation, find_tree_token_limit, score_as_tree, score_separately
from phmr.models.encoder_config import EncoderConfig, load_encoder_config
from phmr.models.pretrained_loading import load_pretrained
from phmr.models.truncation import truncate_options

_BATCH_TOKENS = 384
# Texts are padded to a multiple of this many tokens, and batched by padded length.
_LENGTH_MULTIPLE = 4
_MAX_TEXT_TOKENS = 128
_MAX_PROMPT_TOKENS = 6 * _MAX_TEXT_TOKENS
_MAX_WORKER_THREADS = 4
# The chance cosine of encoding version 1, and the minimum in version 2. Both default encoders measure below it.
_MIN_CHANCE_COSINE = 0.3
_CHANCE_QUANTILE = 0.95
# No two of these sentences share a topic.
_PROBE_SENTENCES = (
    "The farmer repaired his tractor before harvest",
    "Quantum computers factor large integers quickly",
    "She poured warm milk into a blue bowl",
    "Parliament voted against raising income taxes",
    "Two dolphins swam beneath our sailing boat",
    "My dentist recommends brushing twice daily",
    "An orchestra rehearsed that symphony all evening",
    "Heavy snow closed every mountain road",
)


def exceeds_token_limit(text: str, get_tokenizer: Callable[[], Any], prompt: str = "") -> bool:
    """Return whether `text` after `prompt` is too long for one pass. `get_tokenizer` isn't called for a short text."""
    text = prompt + detokenize_text(text)
    # A token covers at least one byte. The margin is for special tokens.
    return len(text.encode()) > _MAX_TEXT_TOKENS - 8 and len(get_tokenizer()(text)["input_ids"]) > _MAX_TEXT_TOKENS


def _load_tokenizer_and_network(model_class: Any, name: str, setting: str, device: torch.device) -> tuple[Any, Any]:
    """Load the model `name` for inference on `device`. Errors name `setting`."""
    dtype = select_inference_dtype(device)
    option = f"--set {setting}="
    tokenizer = load_pretrained(transformers.AutoTokenizer, name, option)
    network = load_pretrained(model_class, name, option, dtype=dtype).to(device).eval().requires_grad_(False)
    pack_linear_layers(network, dtype)
    return tokenizer, network


def map_in_threads[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map `work` over `items` in worker threads. For small batches this is faster than intra-op parallelism."""
    worker_count = min(CORE_COUNT, _MAX_WORKER_THREADS)
    with limit_threads(CORE_COUNT // worker_count):
        pool = ThreadPoolExecutor(worker_count)
        try:
            yield from pool.map(torch.inference_mode()(work), items)
        finally:
            pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class TokenStates:
    """The encoding of one text. H is the encoder's hidden size.

    Attributes:
        ids: The token ids (tokens,).
        states: The last hidden states (tokens, H).
        means: The mean hidden states (2 * H,) of the middle and last layers.
        style: The mean hidden states (2 * H,) of an early layer and the middle one, which are more lexical.
        pooled: The second half (H,) of `means`, if the encoder declares a pooling other than the mean.
    """

    ids: np.ndarray
    states: np.ndarray
    means: np.ndarray
    style: np.ndarray
    pooled: np.ndarray | None = None


class _Tokens(NamedTuple):
    """One input's token `ids`, with masks that are True for the text's tokens and for the pooled tokens."""

    ids: np.ndarray
    text_mask: np.ndarray
    pooling_mask: np.ndarray


class SentenceEncoder:
    """A frozen text encoder, or the encoder of an encoder-decoder model. Errors name `setting`."""

    def __init__(
        self, name: str, device: torch.device, setting: str = "model.text_encoder", encoding_version: int = 2
    ) -> None:
        config_class = type(load_pretrained(transformers.AutoConfig, name, f"--set {setting}="))
        self.is_seq2seq = config_class in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        # A checkpoint such as Sentence-T5's has no decoder weights, so it needs the encoder-only class.
        has_encoder_class = self.is_seq2seq and config_class in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        model_class = transformers.AutoModelForTextEncoding if has_encoder_class else transformers.AutoModel
        self.tokenizer, network = _load_tokenizer_and_network(model_class, name, setting, device)
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        self.device = device
        config = load_encoder_config(name, setting, encoding_version)
        self.measures_chance_cosine = config is not None
        self.config = config or EncoderConfig()
        self.prompt_length = len(self.tokenizer(self.config.prompt.rstrip(), add_special_tokens=False)["input_ids"])

    @cached_property
    def chance_cosine(self) -> float:
        """The cosine similarity that a token rarely exceeds with its best match in an unrelated sentence."""
        if not self.measures_chance_cosine:
            return _MIN_CHANCE_COSINE
        best_cosines = []
        for first, second in permutations(self.encode(_PROBE_SENTENCES, unbatched=True).values(), 2):
            left, right = (torch.from_numpy(sentence.states).float() for sentence in (first, second))
            cosines = torch.cosine_similarity(left[:, None], right, dim=-1).numpy()
            best_cosines.append(np.where(first.ids[:, None] == second.ids, -1, cosines).max(1))
        return max(_MIN_CHANCE_COSINE, float(np.quantile(np.concatenate(best_cosines), _CHANCE_QUANTILE)))

    def encode(self, texts: Sequence[str], unbatched: bool = False) -> dict[str, TokenStates]:
        """Encode each text, truncated to the token limit. `ids` and `states` exclude special tokens and the prompt.

        Every batch is padded to a fixed size, so for a few texts `unbatched`, a batch size of 1, is faster.
        """
        texts = list(dict.fromkeys(texts))
        inputs = self._tokenize(texts, truncation=True, max_length=_MAX_TEXT_TOKENS) if texts else []
        return dict(zip(texts, self._encode_tokens(inputs, unbatched)))

    def encode_in_chunks(self, text: str) -> TokenStates:
        """Encode all of a long `text`, in chunks that each have the prompt and the special tokens."""
        (tokens,) = self._tokenize([text])
        template_indices = np.flatnonzero(~tokens.text_mask)
        text_indices = np.flatnonzero(tokens.text_mask)
        chunk_count = math.ceil(len(text_indices) / max(1, _MAX_TEXT_TOKENS - len(template_indices)))
        inputs = []
        for chunk_indices in np.array_split(text_indices, chunk_count):
            indices = np.union1d(template_indices, chunk_indices)
            inputs.append(_Tokens(*(values[indices] for values in tokens)))
        chunks = self._encode_tokens(inputs, unbatched=True)
        means = np.mean([chunk.means for chunk in chunks], 0)
        return TokenStates(
            np.concatenate([chunk.ids for chunk in chunks]),
            np.concatenate([chunk.states for chunk in chunks]),
            means,
            np.mean([chunk.style for chunk in chunks], 0),
            None if chunks[0].pooled is None else np.split(means, 2)[1],
        )

    def _tokenize(self, texts: Sequence[str], **options: Any) -> list[_Tokens]:
        prompted_texts = [self.config.prompt + detokenize_text(text) for text in texts]
        encoded = self.tokenizer(prompted_texts, return_special_tokens_mask=True, **options)
        inputs = []
        for ids, special_mask in zip(encoded["input_ids"], encoded["special_tokens_mask"]):
            text_mask = ~np.array(special_mask, bool)
            pooling_mask = np.ones_like(text_mask)
            if self.prompt_length:
                prompt_end = np.flatnonzero(text_mask)[: self.prompt_length][-1] + 1
                text_mask[:prompt_end] = False
                pooling_mask[:prompt_end] = self.config.include_prompt or self.config.pooling == "cls"
            # An empty text is represented by its prompt and special tokens.
            inputs.append(_Tokens(np.array(ids), *(mask | (not mask.any()) for mask in (text_mask, pooling_mask))))
        return inputs

    def _encode_tokens(self, inputs: Sequence[_Tokens], unbatched: bool) -> list[TokenStates]:
        indices_by_length = defaultdict[int, list[int]](list)
        for index, tokens in enumerate(inputs):
            padded_length = math.ceil(len(tokens.ids) / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
            indices_by_length[padded_length].append(index)
        batch_sizes = {length: 1 if unbatched else _BATCH_TOKENS // length for length in indices_by_length}
        batches = []
        for length, indices in indices_by_length.items():
            for batch_indices in batched(indices, batch_sizes[length], strict=False):
                batches.append((length, batch_indices))

        def encode_batch(batch: tuple[int, Sequence[int]]) -> dict[int, TokenStates]:
            length, indices = batch
            ids = torch.full((batch_sizes[length], length), self.tokenizer.pad_token_id or 0)
            mask = torch.ones_like(ids)
            for row, index in enumerate(indices):
                token_count = len(inputs[index].ids)
                ids[row, :token_count] = torch.from_numpy(inputs[index].ids)
                mask[row, token_count:] = 0
            with get_device_lock(self.device):
                ids = ids.to(self.device)
                mask = mask.to(self.device)
                layers = self.network(ids, attention_mask=mask, output_hidden_states=True)
                inner_layers = [layers.hidden_states[len(layers.hidden_states) // divisor] for divisor in (6, 2)]
                if self.is_seq2seq:
                    # T5's residual stream isn't normalized, and can exceed the range of the store's float16.
                    inner_layers = [torch.rms_norm(layer.float(), layer.shape[-1:]) for layer in inner_layers]
                states = torch.stack([*inner_layers, layers.last_hidden_state], 2).float().cpu().numpy()
            return {index: self._pool(inputs[index], states[row]) for row, index in enumerate(indices)}

        states_by_index: dict[int, TokenStates] = {}
        for batch_states in map_in_threads(encode_batch, batches):
            states_by_index.update(batch_states)
        return [states_by_index[index] for index in range(len(inputs))]

    def _pool(self, tokens: _Tokens, states: np.ndarray) -> TokenStates:
        """Pool `states` (padded tokens, 3, H), which stacks an early layer, the middle layer and the last layer."""
        states = states[: len(tokens.ids)]
        means = states[tokens.pooling_mask].mean(0)
        pooled = None
        if self.config.pooling != "mean":
            means[-1] = self.config.pool(states[tokens.pooling_mask, -1])
            pooled = means[-1]
        text_states = states[tokens.text_mask, -1].astype(np.float16)
        return TokenStates(tokens.ids[tokens.text_mask], text_states, means[1:].flatten(), means[:2].flatten(), pooled)


class LanguageModel:
    """A frozen causal language model."""

    def __init__(self, name: str, device: torch.device, encoding_version: int = 2) -> None:
        self.tokenizer, self.network = _load_tokenizer_and_network(
            transformers.AutoModelForCausalLM, name, "model.language_model", device
        )
        self.device = device
        self.encoding_version = encoding_version
        self.tree_token_limit = find_tree_token_limit(self.network)

    def score_continuations(self, prompt: str, options: Sequence[str]) -> list[Continuation]:
        """Return each option's token log-probabilities (L,) and mean last hidden state (H,), given `prompt`.

        All options share one forward pass if the input is within `tree_token_limit`.
        """
        prompt_ids = self.tokenizer(prompt)["input_ids"][-_MAX_PROMPT_TOKENS:]
        texts = sorted(set(options))
        ids = self.tokenizer([f" {detokenize_text(text)}" for text in texts], add_special_tokens=False)["input_ids"]
        if self.encoding_version == 1:
            ids = [option_ids[:_MAX_TEXT_TOKENS] for option_ids in ids]
        else:
            ids = truncate_options(ids, _MAX_TEXT_TOKENS // 2, _MAX_TEXT_TOKENS // 2)
        score_options = (
            score_as_tree if len(prompt_ids) + max(map(len, ids)) <= self.tree_token_limit else score_separately
        )
        with get_device_lock(self.device):
            continuations = dict(zip(texts, score_options(self.network, prompt_ids, ids)))
        return [continuations[option] for option in options]
