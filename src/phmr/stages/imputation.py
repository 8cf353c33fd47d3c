"""Imputes missing personality labels with the predictions of the saved model that `types_from` names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from phmr.core.errors import InputError
from phmr.corpus.records import Dataset
from phmr.stages.workspace import Workspace

# The dataset's note lists the imputed types only up to this number of characters.
_MAX_LISTED_CHARACTERS = 12


def apply_run_settings(workspace: Workspace, directory: Path, dataset: Dataset) -> Dataset:
    """Return `dataset` as a run uses it: with the labels that `types_from` imputes, and the settings applied."""
    if workspace.settings.types_from:
        dataset = _impute_labels(workspace, directory, dataset)
    return workspace.settings.apply_to(dataset)


def _impute_labels(workspace: Workspace, directory: Path, dataset: Dataset) -> Dataset:
    """Impute the missing labels of `dataset`, using only lines that no question masks or offers as an option."""
    from phmr.corpus.speaker_documents import remove_masked_lines
    from phmr.experiments.saved_model import SavedModel
    from phmr.stages.portraits import pool_speaker_traits

    if workspace.settings.forecast or dataset.settings.forecast:
        raise InputError("types_from reads a person's later lines too, so it can't be used when forecasting", "--set")
    model = SavedModel(workspace, workspace.registry.find(workspace.settings.types_from))
    scheme = model.vocabulary.scheme
    clips = {clip.name: clip for clip in remove_masked_lines(dataset)}
    scorer = model.create_scorer(directory, replace(dataset, clips=clips, questions=[]), clips)
    unlabeled_keys = {character.key for character in dataset.characters if not getattr(character, scheme.name)}
    pooled_by_speaker = pool_speaker_traits(scorer, lambda example: example.key in unlabeled_keys)
    if not pooled_by_speaker:
        raise InputError("types_from is set, but every listed character who speaks has a type already", directory)

    imputed_types = {key: scheme.to_type(pooled.traits) for key, pooled in pooled_by_speaker.items()}
    characters = []
    for character in dataset.characters:
        if character.key in pooled_by_speaker:
            scores = tuple(scheme.to_scores(pooled_by_speaker[character.key].traits).values())
            character = replace(character, **{scheme.name: scores or imputed_types[character.key]})
        characters.append(character)
    note = f"{dataset.settings.note or ''} {_describe_imputation(model.name, imputed_types)}".strip()
    return replace(dataset, characters=characters, scheme=scheme.name, settings=dataset.settings.replace(note=note))


def _describe_imputation(model_name: str, imputed_types: Mapping[str, str]) -> str:
    """Describe `imputed_types`, which maps character keys to types, in one sentence for the dataset's note."""
    count = len(imputed_types)
    subject = "The type of 1 character was" if count == 1 else f"The types of {count} characters were"
    sentence = f"{subject} predicted by model {model_name}"
    if count > _MAX_LISTED_CHARACTERS:
        return f"{sentence}."
    listed_types = ", ".join(f"{key} {imputed_type}" for key, imputed_type in imputed_types.items())
    return f"{sentence}: {listed_types}."
