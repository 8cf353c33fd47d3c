"""Identifies a frozen text model by its content or commit, independently of its name and location."""

from pathlib import Path

from phmr.core.errors import InputError, get_first_line
from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_files, hash_values, list_files
from phmr.features.runtime import Runtime


def identify_text_model(name: str, option: str = "") -> str:
    """Return the content hash of a model's directory, or a hub model's `repository@commit`, which also loads it.

    A bare name keeps its cached commit, so that no run needs the network. An explicit branch or tag follows the hub.
    `option` is the command-line text that sets `name`, for error messages.
    """
    files = list_files(Path(name)) if Path(name).is_dir() else None
    return hash_files(files) if files else _resolve_hub_name(name, option, refresh=True)


def pin_model_name(name: str) -> str:
    """Return an absolute path or `repository@commit`, which no change of working directory or hub update affects."""
    return str(Path(name).absolute()) if Path(name).is_dir() else identify_text_model(name)


def _resolve_hub_name(name: str, option: str, *, refresh: bool) -> str:
    from phmr.models.hub_cache import pin_revision, refresh_revision

    try:
        if refresh:
            refresh_revision(name)
        return pin_revision(name)
    except Exception as error:  # The hub client raises many exception types, and the fix is the same for all.
        problem = f"no such directory, and the Hugging Face Hub lookup failed ({get_first_line(error)})"
        fix = f"Download the model elsewhere and pass {option}DIRECTORY" + ("" if option else " instead of its name")
        raise InputError(f"{problem}. {fix}", name) from None


def _get_location_file(runtime: Runtime, key: str) -> Path:
    """Return the file that holds the last known directory of the model with `key`."""
    return runtime.root / "text-models" / hash_values(key)


def record_model_directory(runtime: Runtime, name: str) -> None:
    """Record the current directory of a local model, for the bundles that refer to it by an earlier path."""
    if Path(name).is_dir():
        write_atomically(_get_location_file(runtime, identify_text_model(name)), bytes(Path(name).absolute()))


def find_text_model(runtime: Runtime, setting: str, name: str, key: str) -> str:
    """Locate the model that a bundle recorded with `name` and `key`.

    The candidates are `name`, the current value of `model.<setting>`, and the last recorded directory, in that order.
    """
    candidates = [name, getattr(runtime.settings.model, setting)]
    location_file = _get_location_file(runtime, key)
    if location_file.exists():
        candidates.append(location_file.read_text())
    for candidate in candidates:
        if Path(candidate).is_dir() and identify_text_model(candidate) == key:
            return candidate
    if key == name:
        # Older bundles may hold a branch. Its cached commit is the best record of what they were trained with.
        return _resolve_hub_name(name, f"--set model.{setting}=", refresh=False)
    fix = f"if it has moved, pass --set model.{setting}=DIRECTORY"
    raise InputError(f"the text model is missing, or has changed since this model was trained; {fix}", name)
