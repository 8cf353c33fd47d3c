"""A local model's content key and input types, determined without loading it or importing torch."""

import functools
import json
from pathlib import Path

from phmr.core.errors import InputError, get_first_line
from phmr.core.hashing import hash_files, list_files
from phmr.models.settings import ModelSettings

OPTION = "--set model.llm="
_DEFAULT_FRAME_COUNT = 4


def identify_model(name: str) -> str:
    """Return the content hash of the directory `name`, or a hub model's `repository@commit`."""
    if Path(name).is_dir():
        return hash_files(list_files(Path(name)))
    from phmr.models.hub_cache import pin_revision

    return pin_revision(name)


def is_vision_language_model(name: str) -> bool:
    """Return whether the directory or hub model `name` is a decoder with a vision tower."""
    try:
        path = Path(name, "config.json") if Path(name).is_dir() else _download_config(name)
        config = json.loads(path.read_bytes())
        return bool(config.get("vision_config")) and not config.get("is_encoder_decoder")
    except Exception as error:  # The hub client raises many exception types, and the fix is the same for all.
        fix = f"Download the model elsewhere and give {OPTION}DIRECTORY, or give a server as model.llm_url"
        raise InputError(f"could not read its config.json ({get_first_line(error)}). {fix}", name) from None


@functools.cache
def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    repository, _, commit = identify_model(name).partition("@")
    return Path(hf_hub_download(repository, "config.json", revision=commit))


def get_frame_count(settings: ModelSettings) -> int:
    """Return how many frames the reasoner reads for a question. A server gets frames only if `llm_frames` is set."""
    if settings.reasoner != "llm":
        return 0
    if settings.llm_url:
        return settings.llm_frames or 0
    if not is_vision_language_model(settings.llm):
        return 0
    return _DEFAULT_FRAME_COUNT if settings.llm_frames is None else settings.llm_frames
