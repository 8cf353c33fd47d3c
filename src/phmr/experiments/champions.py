"""Associates saved models with datasets, and tracks each dataset's champion."""

from collections.abc import Callable, Sequence
from functools import cache

from phmr.core.errors import InputError
from phmr.corpus.fingerprint import Fingerprint, HashedDataset
from phmr.corpus.problems import format_examples
from phmr.corpus.records import Dataset
from phmr.corpus.splits import assign_splits
from phmr.experiments.bundle import Bundle, load_bundle
from phmr.experiments.provenance import Provenance
from phmr.store.checksums import CorruptDataError
from phmr.store.registry import Decision, Registry


def _load_fingerprint(provenance: Provenance) -> Fingerprint | None:
    """Load the fingerprint of the training dataset of `provenance`. Return None if the model is corrupt."""
    try:
        return provenance.fingerprint
    except CorruptDataError:
        return None


def _build_dataset_filter(registry: Registry, fingerprint: Fingerprint | None) -> Callable[[str], bool]:
    """Build a predicate for whether a model was trained on the dataset with `fingerprint`.

    A corrupt model matches every dataset, so that it is reported and never silently skipped.
    """

    @cache
    def is_same_dataset(model: str) -> bool:
        model_fingerprint = _load_fingerprint(Provenance(registry.root / model))
        return fingerprint is None or model_fingerprint is None or fingerprint.matches(model_fingerprint)

    return is_same_dataset


def get_history(registry: Registry, dataset: Dataset) -> list[Decision]:
    """Return the promotion decisions for the models of `dataset`."""
    is_same_dataset = _build_dataset_filter(registry, HashedDataset(dataset).fingerprint)
    return [decision for decision in registry.load_history() if is_same_dataset(decision.model)]


def find_champion(registry: Registry, dataset: Dataset) -> str | None:
    """Find the name of the champion of `dataset`, or None if it has none."""
    is_same_dataset = _build_dataset_filter(registry, HashedDataset(dataset).fingerprint)
    return next(filter(is_same_dataset, reversed(registry.list_champions())), None)


def list_current_champions(registry: Registry) -> list[str]:
    """List the current champion of each dataset, newest first."""
    current_champions = []
    remaining = registry.list_champions()
    while remaining:
        champion = remaining.pop()
        current_champions.append(champion)
        is_same_dataset = _build_dataset_filter(registry, _load_fingerprint(Provenance(registry.root / champion)))
        remaining = [model for model in remaining if not is_same_dataset(model)]
    return current_champions


def select_default_model(registry: Registry, hashed_dataset: HashedDataset | None) -> Provenance | None:
    """Select the champion of `hashed_dataset`, or else its latest model that was not fitted on its test split.

    If it has no model, or is None, the model of another dataset is selected only if the choice is unambiguous: just
    one has this cast, or just one has any model. Otherwise `InputError` lists the choices.
    """
    champions = registry.list_champions()
    fallback = None
    # The first model of each other dataset.
    other_models: list[Provenance] = []
    for name in _list_models_by_priority(registry):
        provenance = Provenance(registry.root / name)
        fingerprint = _load_fingerprint(provenance)
        if fingerprint is None:
            # A corrupt model may be of any dataset. It is selected, so that loading it reports the error.
            if hashed_dataset or not other_models:
                return provenance
        elif hashed_dataset and provenance.has_same_dataset(hashed_dataset):
            # A copy of the dataset with other splits counts as the same dataset.
            if name in champions or not _is_fitted_on_test(provenance, hashed_dataset):
                return provenance
            fallback = fallback or provenance
        elif not any(fingerprint.matches(other.fingerprint) for other in other_models):
            other_models.append(provenance)
    return fallback or _select_unambiguous_model(registry, other_models, hashed_dataset)


def _list_models_by_priority(registry: Registry) -> list[str]:
    """List the champions, then the latest model, then all other models, each newest first."""
    latest = registry.get_latest()
    models = list(reversed(registry.list_champions()))
    if latest:
        models.append(latest)
    models += reversed(registry.list_model_names())
    return list(dict.fromkeys(models))


def _select_unambiguous_model(
    registry: Registry, models: Sequence[Provenance], hashed_dataset: HashedDataset | None
) -> Provenance | None:
    """Select the only one of `models` that has the cast of `hashed_dataset`, or else the only one of `models`."""
    candidates = models
    if hashed_dataset:
        candidates = [
            model for model in models if model.fingerprint.has_same_cast(hashed_dataset.fingerprint)
        ] or models
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    labels = "; ".join(f"{model.directory.name} for {_describe_dataset(model.bundle)}" for model in candidates)
    if hashed_dataset:
        message = f"no model was trained on this dataset, and {len(candidates)} others have one; choose with --model"
    else:
        message = f"{len(candidates)} datasets have models; give load_model a `dataset` or one of these models"
    raise InputError(f"{message}: {labels}", registry.root)


def _is_fitted_on_test(provenance: Provenance, hashed_dataset: HashedDataset) -> bool:
    """Return whether a model was fitted on a group that `hashed_dataset` puts in the test split of the model's fold."""
    used_groups = provenance.find_used_groups(hashed_dataset)
    clips = assign_splits(hashed_dataset.dataset, provenance.bundle.split).clips.values()
    return any(clip.split == "test" and used_groups.get(clip.group) == "train" for clip in clips)


def _describe_dataset(bundle: Bundle) -> str:
    return bundle.dataset_name or f"the dataset of {format_examples(bundle.trained_clips)}"


def promote_model(registry: Registry, ref: str) -> str:
    """Make the model `ref` the champion of its dataset, and return its name."""
    directory = registry.find(ref)
    load_bundle(directory)  # Raises for a corrupt bundle.
    if directory.parent.resolve() != registry.root.resolve():
        message = f"only a model in {registry.root} can be champion; copy its directory there first"
        raise InputError(message, directory)
    with registry.results.lock("registry"):
        if directory.name not in list_current_champions(registry):
            registry.record(Decision(action="promote", model=directory.name, reason="promoted by hand"))
    return directory.name


def roll_back_champion(registry: Registry, dataset: Dataset | None = None) -> str:
    """Restore the previous champion of `dataset`, and return its name. The default is the newest champion's dataset."""
    with registry.results.lock("registry"):
        current = find_champion(registry, dataset) if dataset else registry.get_newest_champion()
        champions = []
        if current:
            is_same_dataset = _build_dataset_filter(registry, _load_fingerprint(Provenance(registry.root / current)))
            champions = list(filter(is_same_dataset, registry.list_champions()))
        if len(champions) < 2:
            raise InputError("there is no earlier champion to return to", registry.root)
        previous = champions[-2]
        registry.find(previous)  # Raises if the model has been deleted.
        registry.record(Decision(action="rollback", model=champions[-1], reason=f"returned to {previous}"))
    return previous


def find_model(registry: Registry, ref: str | None, hashed_dataset: HashedDataset | None) -> Provenance:
    """Find the model `ref`, or the default model for `hashed_dataset` if `ref` is None."""
    default_model = None if ref else select_default_model(registry, hashed_dataset)
    # This raises if there is no model, or if it is corrupt.
    directory = registry.find(default_model.directory.name if default_model else ref)
    return default_model or Provenance(directory)
