"""Loads a pretrained model's components, by directory or by Hugging Face name, which may end in `@revision`."""

import pickle
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from phmr.core.errors import InputError, get_first_line
from phmr.models.checkpoint_formats import read_checkpoint
from phmr.models.hub_cache import get_snapshot_directory, pin_revision, verify_snapshot

_MAX_LISTED_KEYS = 5
# Without its files a tokenizer has only special tokens, and in T5 and mBART a word boundary.
_MIN_VOCABULARY_SIZE = 2


def load_pretrained(component_class: Any, name: str, option: str, **options: Any) -> Any:
    """Call `component_class.from_pretrained`, and reject mismatched weights and tokenizers with no vocabulary.

    No code from the model's repository is run. `option` is the command-line text that sets `name`, for error messages.
    """
    transformers.utils.logging.disable_progress_bar()
    # `_describe_mismatches` checks what the library's load report would print.
    transformers.utils.logging.set_verbosity_error()
    try:
        if Path(name).is_dir():
            return _load_and_validate(component_class, name, Path(name), options)
        return _load_from_hub(component_class, pin_revision(name), options)
    except InputError:
        raise
    except _MismatchError as error:
        raise InputError(f"{error}. Give a matching model by name, or with {option}DIRECTORY", name) from None
    except Exception as error:  # The hub client, the tokenizers and the file readers share no base class.
        cause = get_first_line(error)
        raise InputError(f"could not load {name} ({cause}). Download it elsewhere and give {option}DIRECTORY") from None


def load_whisper(component_class: Any, name: str, option: str, **options: Any) -> Any:
    """Call `load_pretrained`, after checking that `name` is a Whisper model."""
    if load_pretrained(transformers.AutoConfig, name, option).model_type != "whisper":
        raise InputError(f"{option.removeprefix('--set ').rstrip('= ')} must be a Whisper model", name)
    return load_pretrained(component_class, name, option, **options)


def require_directory(path: str, option: str) -> str:
    """Return `path` if it is a directory. `load_pretrained` would take any other path for a Hugging Face name."""
    if not Path(path).is_dir():
        raise InputError(f"no such directory; give {option}DIRECTORY", path)
    return path


class _MismatchError(Exception):
    """A model's files load, but leave the class with random weights or no vocabulary."""


def _load_from_hub(component_class: Any, pinned_name: str, options: Mapping[str, Any]) -> Any:
    """Load `repository@commit` from the cache, or download it if the cache lacks a file."""
    repository, _, commit = pinned_name.partition("@")
    directory = get_snapshot_directory(pinned_name)
    if _is_network_class(component_class):
        verify_snapshot(pinned_name)
    # Unless `local_files_only` is set, a tokenizer lists its repository even if all of its files are cached.
    with suppress(Exception):
        return _load_and_validate(
            component_class, repository, directory, {**options, "revision": commit, "local_files_only": True}
        )
    return _load_and_validate(component_class, repository, directory, {**options, "revision": commit})


def _is_network_class(component_class: Any) -> bool:
    return issubclass(component_class, transformers.PreTrainedModel) or component_class.__name__.startswith("AutoModel")


def _load_and_validate(component_class: Any, source: str, directory: Path, options: Mapping[str, Any]) -> Any:
    """Load and check `source`, whose files are in `directory` once they are downloaded."""
    options = {**options, "trust_remote_code": False}
    if _is_network_class(component_class):
        return _load_network(component_class, source, directory, options)
    component = component_class.from_pretrained(source, **options)
    tokenizer: Any = getattr(component, "tokenizer", component)
    if hasattr(tokenizer, "get_vocab"):
        tokens = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
        if len(tokens) < _MIN_VOCABULARY_SIZE:
            raise _MismatchError("the tokenizer has no vocabulary: tokenizer.json is missing or empty")
    return component


def _load_network(component_class: Any, source: str, directory: Path, options: Mapping[str, Any]) -> Any:
    # With `ignore_mismatched_sizes` the mismatched keys are returned. Without it, the error doesn't name them.
    options = {**options, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        network, loading_info = component_class.from_pretrained(source, **options)
    except pickle.UnpicklingError:
        # transformers reads `pytorch_model.bin` with `torch.load`, which refuses the non-zip format.
        with tempfile.TemporaryDirectory() as converted_directory:
            _convert_checkpoints(directory, Path(converted_directory))
            network, loading_info = component_class.from_pretrained(converted_directory, **options)
    mismatches = _describe_mismatches(network, loading_info)
    if mismatches:
        raise _MismatchError(f"the weights don't fit {type(network).__name__}: {'; '.join(mismatches)}")
    return network


def _convert_checkpoints(source_directory: Path, output_directory: Path) -> None:
    """Mirror a model's directory, with its PyTorch checkpoints rewritten in the zip format."""
    for path in source_directory.iterdir():
        if path.match("pytorch_model*.bin"):
            torch.save(read_checkpoint(path), output_directory / path.name)
        else:
            (output_directory / path.name).symlink_to(path.absolute())


def _describe_mismatches(network: Any, loading_info: Mapping[str, Any]) -> list[str]:
    """Describe the keys that were initialized at random or dropped from a layer. phmr never uses a pooler."""
    keys_by_problem = {
        "missing": loading_info["missing_keys"],
        "wrong shape": [key for key, *_shapes in loading_info["mismatched_keys"]],
        "unexpected": _select_layer_parameters(network, loading_info["unexpected_keys"]),
    }
    mismatches = []
    for problem, keys in keys_by_problem.items():
        used_keys = sorted(key for key in keys if "pooler" not in key.split("."))
        if used_keys:
            omitted_count = len(used_keys) - _MAX_LISTED_KEYS
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            mismatches.append(f"{problem} {', '.join(used_keys[:_MAX_LISTED_KEYS])}{suffix}")
    return mismatches


def _select_layer_parameters(network: Any, keys: Collection[str]) -> list[str]:
    """Select the `keys` that are parameters inside the network's layer stacks.

    Those belong to another architecture. The rest are task heads, other towers and obsolete buffers.
    """
    prefix = f"{network.base_model_prefix}."
    modules = {name.removeprefix(prefix): module for name, module in network.named_modules()}
    stack_prefixes = tuple(f"{name}." for name, module in modules.items() if isinstance(module, nn.ModuleList))
    selected_keys = []
    for key in keys:
        module_name, _, attribute = key.removeprefix(prefix).rpartition(".")
        # In GPT-2's relatives, an attention module's `bias` is its causal mask.
        is_parameter = attribute == "weight" or (attribute == "bias" and hasattr(modules.get(module_name), "weight"))
        if is_parameter and module_name.startswith(stack_prefixes):
            selected_keys.append(key)
    return selected_keys
