"""The plugins that a saved model was trained with: copying their source into its bundle, and resolving them later."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from phmr.core.errors import InputError
from phmr.core.plugins import Plugin, PluginReference, parse_references
from phmr.experiments.bundle import CODE_DIRECTORY, Bundle
from phmr.features.runtime import RuntimeSettings


class PluginNotAllowedError(InputError):
    """A model was trained with a plugin, and the current settings reference no plugin with the same code hash."""


def copy_plugin_sources(plugins: Iterable[Plugin], model_directory: Path) -> None:
    """Copy the source files of `plugins` into `model_directory`.

    A plugin with a file that would overwrite a different file of the same name goes in a subdirectory, by code hash.
    """
    shared_directory = model_directory / CODE_DIRECTORY
    for plugin in plugins:
        sources = plugin.read_files()
        has_conflict = any(
            (shared_directory / name).exists() and (shared_directory / name).read_bytes() != source
            for name, source in sources.items()
        )
        directory = shared_directory / plugin.code_hash if has_conflict else shared_directory
        for name, source in sources.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source)


def resolve_bundled_plugins(model_directory: Path, bundle: Bundle, settings: RuntimeSettings) -> dict[str, str]:
    """Map each plugin reference in `bundle` to a reference in `settings` with the same code hash.

    Only plugins that `settings` references are imported. Raise `PluginNotAllowedError` if any has no match.
    """
    backbones = [choice.name for choice in bundle.video.list_backbones()] if "video" in bundle.recipes else []
    allowed_references = settings.list_plugins()
    resolved = {}
    mismatches = []
    # The suggested `code` setting keeps its current entries, since another model may need them.
    suggested_references = [entry.text for entry in parse_references(settings.code) if not entry.is_missing()]
    for reference in parse_references([bundle.model.reasoner, bundle.model.predictor, *backbones]):
        code_hash = bundle.hashes[reference.text]
        candidates = [allowed for allowed in allowed_references if allowed.class_name == reference.class_name]
        for candidate in candidates:
            if not candidate.is_missing() and candidate.load().code_hash == code_hash:
                resolved[reference.text] = candidate.text
                break
        else:
            mismatches.append(f"{reference.text}, which {_describe_mismatch(reference, candidates)}")
            suggested_references.append(_format_bundled_reference(reference, model_directory, code_hash))
    if mismatches:
        hint = f"To use the model's own copy, give --set code={','.join(suggested_references)}, or choose another model"
        raise PluginNotAllowedError(f"was trained with {', and '.join(mismatches)}. {hint}", model_directory)
    return resolved


def _describe_mismatch(reference: PluginReference, candidates: Sequence[PluginReference]) -> str:
    """Describe why none of `candidates` matches `reference`, as the predicate of a sentence."""
    if any(candidate.absolute_text == reference.text for candidate in candidates):
        return "is missing" if reference.is_missing() else "has changed since, or uses a file that has"
    description = "is imported only if you name it"
    for candidate in candidates:
        description += f" ({candidate.text} is {'missing' if candidate.is_missing() else 'other code'})"
    return description


def _format_bundled_reference(reference: PluginReference, model_directory: Path, code_hash: str) -> str:
    """Format the `file.py:Name` reference to the copy of the plugin `reference` in `model_directory`."""
    directory = model_directory / CODE_DIRECTORY
    if (directory / code_hash).is_dir():
        directory /= code_hash
    return f"{directory / Path(reference.location).name}:{reference.class_name}"
