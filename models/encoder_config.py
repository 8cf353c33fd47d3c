"""The pooling and the prompt that a text encoder declares in its sentence-transformers files or its model card."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import numpy as np

from phmr.models.hub_cache import list_repository_files
from phmr.models.pretrained_loading import load_pretrained

# Each pooling mode, with the suffix of the flag that selects it in older configuration files.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "lasttoken": "lasttoken",
    "max": "max_tokens",
    "weightedmean": "weightedmean_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
# The E5 family declares its prompt only in its model card, which prescribes "query: " for symmetric tasks.
_MODEL_CARD_PROMPT = re.compile(r"""(?:start with|prefix) ["'`](query: )["'`]""")
# Both encoding versions treat these models alike, so their stored rows stay valid and they need no further files.
VERSION_INDEPENDENT_ENCODERS = ("sentence-transformers/all-mpnet-base-v2", "sentence-transformers/all-MiniLM-L6-v2")


@dataclass(frozen=True)
class EncoderConfig:
    """How an encoder turns a text into one vector. With `include_prompt`, the prompt's tokens are pooled too."""

    pooling: str = "mean"
    prompt: str = ""
    include_prompt: bool = True

    @classmethod
    def from_pretrained(cls, source: str, *, revision: str | None = None, **_: Any) -> Self:
        """Read the configuration of a directory or a Hugging Face repository. A missing file leaves the defaults."""
        read_file = functools.partial(_read_optional_file, source, revision)
        pooling = {}
        for module in json.loads(read_file("modules.json") or "[]"):
            if module["type"].endswith(".Pooling"):
                pooling = json.loads(read_file(f"{module['path']}/config.json") or "{}")
        flagged_modes = [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or flagged_modes or "mean"
        mode = modes if isinstance(modes, str) else modes[0]
        if mode not in _POOLING_FLAGS:
            raise ValueError(f"pooling mode {mode!r} is not one of {', '.join(_POOLING_FLAGS)}")
        config = json.loads(read_file("config_sentence_transformers.json") or "{}")
        prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name") or "query")
        if not prompt:
            match = _MODEL_CARD_PROMPT.search(read_file("README.md"))
            prompt = match[1] if match else ""
        return cls(mode, prompt, pooling.get("include_prompt", True))

    def pool(self, states: np.ndarray) -> np.ndarray:
        """Pool `states` of shape (tokens, dim) into (dim,)."""
        match self.pooling:
            case "cls":
                return states[0]
            case "lasttoken":
                return states[-1]
            case "max":
                return states.max(0)
            case "weightedmean":
                return np.average(states, 0, np.arange(1, len(states) + 1))
            case "mean_sqrt_len_tokens":
                return states.sum(0) / len(states) ** 0.5
            case _:
                return states.mean(0)


def load_encoder_config(name: str, setting: str, encoding_version: int) -> EncoderConfig | None:
    """Return the configuration of the model that `setting` names, or None if it is encoded as in version 1."""
    if encoding_version == 1 or name.partition("@")[0] in VERSION_INDEPENDENT_ENCODERS:
        return None
    return load_pretrained(EncoderConfig, name, f"--set {setting}=")


def _read_optional_file(source: str, revision: str | None, file_name: str) -> str:
    """Return the text of a model's file, or "" if it has none. An unreachable hub raises, since it may have one."""
    path = Path(source, file_name)
    if not Path(source).is_dir() and file_name in list_repository_files(f"{source}@{revision}"):
        path = Path(huggingface_hub.hf_hub_download(source, file_name, revision=revision))
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
