"""Scores options by their likelihood under a local causal, encoder-decoder or vision-language model."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from phmr.core.caching import cache_recent
from phmr.core.devices import get_device_lock, select_inference_dtype
from phmr.core.errors import InputError, WorkError
from phmr.core.hashing import hash_bytes, hash_values
from phmr.core.onednn import pack_linear_layers
from phmr.corpus.example import Example
from phmr.models.continuations import (
    find_tree_token_limit,
    score_as_tree,
    score_separately,
    score_with_decoder,
    score_with_prefix_cache,
)
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.identity import OPTION, identify_model, is_vision_language_model
from phmr.models.llm.prompts import normalize_text, render_prompt
from phmr.models.pretrained_loading import load_pretrained
from phmr.models.settings import ModelSettings

# Part of each cache key. Increment it when the likelihood of the same prompt and option changes.
_SCORING_VERSION = 1
_MAX_OPTION_TOKENS = 256
# The option tokens in one forward pass. It bounds the memory of the logits, and the size of a tree's attention mask.
_MAX_PASS_TOKENS = 512
# For a model with relative positions, such as T5, whose config sets no limit.
_DEFAULT_MAX_POSITIONS = 4096


class Prompt(NamedTuple):
    """A rendered prompt, and the JPEG `images` that precede it."""

    text: str
    images: tuple[bytes, ...] = ()


class Likelihood(NamedTuple):
    """An option's log-probability, summed over its tokens."""

    log_probability: float
    token_count: int


def score_examples(
    examples: Sequence[Example], settings: ModelSettings, device: torch.device, cache: ContentCache | None
) -> list[list[float]]:
    """Score each option as log p(option | context) - log p(option), per token.

    The prior is the likelihood after the same template without lines, frames or personality. With no context that
    difference is 0 for every option, so the score is then the prior alone. That is the answer-only baseline.
    """
    prompts = [build_prompts(example, settings) for example in examples]
    requests = []
    for example, example_prompts in zip(examples, prompts):
        requests += [(prompt, option) for prompt in example_prompts for option in example.options]
    likelihoods = _compute_likelihoods(requests, settings.llm, device, cache)

    def score_option(prompt: Prompt, prior_prompt: Prompt, option: str) -> float:
        log_probability, token_count = likelihoods[prompt, option]
        if prompt != prior_prompt:
            log_probability -= likelihoods[prior_prompt, option].log_probability
        return log_probability / token_count

    return [[score_option(*pair, option) for option in example.options] for example, pair in zip(examples, prompts)]


def build_prompts(example: Example, settings: ModelSettings) -> tuple[Prompt, Prompt]:
    """Build the prompt with the context of `example`, and the one for its options' prior."""
    prompt = Prompt(render_prompt(example, settings), tuple(frame.jpeg for frame in example.frames))
    return prompt, Prompt(render_prompt(replace(example, lines=(), frames=(), personality=None), settings))


def _compute_likelihoods(
    requests: Sequence[tuple[Prompt, str]], name: str, device: torch.device, cache: ContentCache | None
) -> dict[tuple[Prompt, str], Likelihood]:
    """Return the likelihood of each (prompt, option). The model `name` is loaded only if `cache` lacks one."""
    model_key = identify_model(name)
    keys = {
        (prompt, option): hash_values(
            _SCORING_VERSION, model_key, prompt.text, [*map(hash_bytes, prompt.images)], option
        )
        for prompt, option in requests
    }
    values = cache.load(keys.values()) if cache else {}
    pending_options = defaultdict[Prompt, list[str]](list)
    for (prompt, option), key in keys.items():
        if key not in values:
            pending_options[prompt].append(option)
    for prompt, options in pending_options.items():
        options.sort()  # The rounding must not depend on the order of the options.
        likelihoods = _load_model(name, model_key, device).compute_likelihoods(prompt, options)
        new_values = {keys[prompt, option]: likelihood for option, likelihood in zip(options, likelihoods)}
        if cache:
            cache.save(new_values)
        values |= new_values
    return {request: Likelihood(*values[key]) for request, key in keys.items()}


@cache_recent(1)
def _load_model(name: str, model_key: str, device: torch.device) -> LocalModel:
    """Load `name` once for all conditions and seeds. `model_key` only invalidates the cached instance."""
    return LocalModel(name, device)


class LocalModel:
    """A frozen generative model. Only a vision-language model has a `processor`, and uses its chat template."""

    def __init__(self, name: str, device: torch.device) -> None:
        config = load_pretrained(transformers.AutoConfig, name, OPTION)
        self.is_encoder_decoder = config.is_encoder_decoder
        self.processor = None
        if is_vision_language_model(name):
            model_class = transformers.AutoModelForImageTextToText
            self.processor = load_pretrained(transformers.AutoProcessor, name, OPTION)
            if not getattr(self.processor, "chat_template", None):
                raise InputError("a vision-language model needs a processor with a chat template", name)
        elif self.is_encoder_decoder:
            model_class = transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            message = f"model.llm must be a generative model, not {config.model_type}"
            raise InputError(f"{message}; for a text encoder, set model.reasoner=transformer", name)
        else:
            model_class = transformers.AutoModelForCausalLM
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, name, OPTION)
        self.tokenizer.truncation_side = "left"
        dtype = select_inference_dtype(device)
        self.network = load_pretrained(model_class, name, OPTION, dtype=dtype).to(device).eval().requires_grad_(False)
        # T5 reads its layers' `weight` in every pass, which would unpack them.
        if not self.is_encoder_decoder:
            pack_linear_layers(self.network, dtype)
        self.tree_token_limit = 0 if self.is_encoder_decoder else find_tree_token_limit(self.network)
        max_positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_MAX_POSITIONS
        self.max_option_tokens = min(_MAX_OPTION_TOKENS, max_positions // 4)
        self.max_prompt_tokens = max_positions - self.max_option_tokens
        control_tokens = [token for token in self.tokenizer.get_added_vocab() if re.match(r"[<\[].", token)]
        self._control_token_pattern = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")

    @torch.inference_mode()
    def compute_likelihoods(self, prompt: Prompt, options: Sequence[str]) -> list[Likelihood]:
        """Return the likelihood of each of `options` as a continuation of `prompt`."""
        text, inputs = self._encode_prompt(prompt)
        separator = "" if self.is_encoder_decoder or not text[-1:].strip() else " "
        texts = [separator + self._escape_control_tokens(normalize_text(option)) for option in options]
        # An option needs a token, even if the tokenizer drops all of its characters.
        option_ids = [
            ids[: self.max_option_tokens] or [0] for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        ]
        with get_device_lock(self.network.device):
            log_probabilities = self._score_tokens(inputs, option_ids, has_images=bool(prompt.images))
        if not all(np.isfinite(values).all() for values in log_probabilities):
            raise WorkError(f"model.llm gave non-finite log-probabilities in {self.network.dtype}; try device=cpu")
        return [Likelihood(float(values.sum(dtype=np.float64)), len(values)) for values in log_probabilities]

    def _escape_control_tokens(self, text: str) -> str:
        """Insert a space into each name such as `<image>` or `</s>`, so that it is tokenized as plain text."""
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def _encode_prompt(self, prompt: Prompt) -> tuple[str, Any]:
        """Return the full text of `prompt`, and the network's inputs. A text that is too long loses its start."""
        text = self._escape_control_tokens(prompt.text)
        if not self.processor:
            ids = self.tokenizer(text, truncation=True, max_length=self.max_prompt_tokens)["input_ids"]
            ids = ids or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id or 0]
            return text, {"input_ids": torch.tensor([ids], device=self.network.device)}
        content = [*({"type": "image"} for _ in prompt.images), {"type": "text", "text": text}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        options: dict[str, Any] = {"add_special_tokens": not text.startswith(self.tokenizer.bos_token or "\0")}
        if prompt.images:
            options["images"] = [[Image.open(io.BytesIO(jpeg)) for jpeg in prompt.images]]
            # Tiling would enlarge each small frame into as many as 17 images.
            if getattr(self.processor.image_processor, "do_image_splitting", False):
                options["do_image_splitting"] = False
        inputs = self.processor(text=[text], return_tensors="pt", **options)
        token_count = inputs["input_ids"].shape[1]
        if token_count > self.max_prompt_tokens:
            message = f"a prompt has {token_count} tokens, and the limit of model.llm is {self.max_prompt_tokens}"
            raise InputError(f"{message}; lower model.llm_frames or model.llm_context_characters")
        return text, inputs.to(self.network.device, dtype=self.network.dtype)

    def _score_tokens(self, inputs: Any, options: Sequence[list[int]], *, has_images: bool) -> list[np.ndarray]:
        """Return each option's token log-probabilities, by the fastest method that is exact for this network."""
        if has_images:
            # A tree mask would override the positions and the attention pattern that some networks give to images.
            return score_with_prefix_cache(self.network, inputs, options, stepwise=not self.tree_token_limit)
        prompt_ids = inputs["input_ids"][0].tolist()
        log_probabilities = []
        for chunk in _split_by_token_count(options):
            if self.is_encoder_decoder:
                log_probabilities += score_with_decoder(self.network, prompt_ids, chunk)
            else:
                fits_tree = len(prompt_ids) + max(map(len, chunk)) <= self.tree_token_limit
                continuations = (score_as_tree if fits_tree else score_separately)(self.network, prompt_ids, chunk)
                log_probabilities += [values for values, _ in continuations]
        return log_probabilities


def _split_by_token_count(options: Sequence[list[int]]) -> Iterator[list[list[int]]]:
    """Yield consecutive chunks of `options` with at most `_MAX_PASS_TOKENS` tokens."""
    chunk: list[list[int]] = []
    for option in options:
        if sum(map(len, chunk)) + len(option) > _MAX_PASS_TOKENS:
            yield chunk
            chunk = []
        chunk.append(option)
    yield chunk
