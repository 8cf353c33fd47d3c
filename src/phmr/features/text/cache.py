"""Caches the outputs of frozen text models in the store, so that a model runs only on new inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers

from phmr.core.hashing import hash_values
from phmr.core.progress import show_progress
from phmr.features.runtime import Runtime
from phmr.features.text.model_identity import identify_text_model, pin_model_name
from phmr.features.verification import verify_model_once
from phmr.models.encoder_config import EncoderConfig, load_encoder_config
from phmr.models.pretrained_loading import load_pretrained
from phmr.models.text_encoders import SentenceEncoder, exceeds_token_limit
from phmr.store.text_cache import get_or_compute, open_text_store, round_to_float16

# Increment this when the values stored for a text change. These rows take hours to compute, so unlike training results
# they are not keyed by the source code.
_CACHE_VERSION = 2
# Existing stores hold valid rows of these models under cache version 1 and the name without a revision.
_LEGACY_MODEL_KEYS = {
    "HuggingFaceTB/SmolLM2-360M@f8027fd0eaeea54caa13c31d31b9fdc459c38b49",
    "sentence-transformers/all-mpnet-base-v2@e8c3b32edf5434bc2275fc9bab85f82640a19130",
}

# Added to the cache key of an input with an option that is encoded past the token limit. Other keys are unaffected.
LONG_OPTIONS = "long options"


@dataclass(frozen=True)
class TextModel:
    """A reference to a frozen text model.

    `setting` is the setting whose value is `name`. `key` identifies the weights, which may change within a directory.
    """

    name: str
    key: str
    setting: str
    encoding_version: int

    @classmethod
    def from_name(cls, name: str, setting: str, encoding_version: int) -> Self:
        """Resolve `name`, which is the value of `setting`."""
        key = identify_text_model(name, f"--set {setting}=")
        return cls(pin_model_name(name), key, setting, encoding_version)

    @property
    def label(self) -> str:
        """The name without its revision, for progress bars and the store."""
        return self.name if Path(self.name).is_dir() else self.name.partition("@")[0]

    def get_encoding_key(self, *, uses_chance_cosine: bool = False) -> tuple[Any, ...]:
        """Return what an encoder's rows depend on besides `key`. It is empty where both encoding versions agree."""
        config = _load_encoder_config(self)
        if config is None or (config == EncoderConfig() and not uses_chance_cosine):
            return ()
        return (vars(config),)

    def is_long_option(self, text: str) -> bool:
        """Return whether this encoding version encodes more of the option `text` than version 1 does."""
        if self.encoding_version == 1:
            return False
        if self.setting == "model.language_model":
            prompt = " "
        else:
            prompt = (_load_encoder_config(self) or EncoderConfig()).prompt
        return exceeds_token_limit(text, lambda: _load_tokenizer(self), prompt)


@functools.lru_cache(maxsize=4)
def _load_encoder_config(model: TextModel) -> EncoderConfig | None:
    return load_encoder_config(model.name, model.setting, model.encoding_version)


@functools.lru_cache(maxsize=4)
def _load_tokenizer(model: TextModel) -> Any:
    return load_pretrained(transformers.AutoTokenizer, model.name, f"--set {model.setting}=")


@functools.lru_cache(maxsize=2)
def get_sentence_encoder(model: TextModel, device: torch.device) -> SentenceEncoder:
    """Return the encoder for `model` on `device`, and load it on first use."""
    return SentenceEncoder(model.name, device, model.setting, model.encoding_version)


def get_or_compute_rows(
    runtime: Runtime,
    input_kind: str,
    model_label: str,
    model_key: str,
    inputs: Sequence[Any],
    compute_rows: Callable[[list[int]], Iterable[np.ndarray]],
    chunk_size: int = 80,
    encoding_key: Sequence[Any] = (),
) -> list[np.ndarray]:
    """Return a float16 matrix for each of `inputs`, from the store if it is there.

    `compute_rows` receives the indices of the uncached inputs, `chunk_size` at a time: enough to fill the model's
    batches, and under a minute's work on two cores. `input_kind` is the unit of the progress bar and also part of the
    cache key, so its values must not change. `encoding_key` holds any other value that all the rows depend on.
    """

    def compute_with_progress(indices: list[int]) -> Iterator[np.ndarray]:
        with show_progress(f"Encoding with {Path(model_label).name}", len(indices), input_kind) as progress:
            for start in range(0, len(indices), chunk_size):
                yield from compute_rows(indices[start : start + chunk_size])
                progress.update(min(start + chunk_size, len(indices)))

    if runtime.skip_text_cache:
        return [round_to_float16(rows, model_label) for rows in compute_with_progress(list(range(len(inputs))))]
    if model_key in _LEGACY_MODEL_KEYS:
        rows_key = hash_values(input_kind, 1, model_key.partition("@")[0], *encoding_key)
    else:
        if inputs:
            verify_model_once(runtime, (input_kind, model_key), lambda: list(compute_rows([0])))
        rows_key = hash_values(input_kind, _CACHE_VERSION, model_key, *encoding_key)
    store = open_text_store(runtime.open_store())
    input_keys = [hash_values(model_input) for model_input in inputs]
    return get_or_compute(store, (rows_key, model_label), input_keys, compute_with_progress)
