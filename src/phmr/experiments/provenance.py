"""Determines which groups of a dataset a saved model was trained on, even if they have been renamed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from phmr.core.errors import InputError
from phmr.corpus.fingerprint import Fingerprint, HashedDataset, find_matching_groups, hash_splits, merge_hashes
from phmr.corpus.records import SPLITS, Dataset, Question, Split
from phmr.corpus.settings import SplitSettings
from phmr.corpus.splits import assign_splits
from phmr.corpus.vocabulary import Vocabulary
from phmr.experiments.bundle import Bundle, load_bundle
from phmr.store.results import Ref, ResultStore
from phmr.store.snapshots import load_snapshot

# A bundle's passage hashes by split. `inherited` holds those of the model that it was initialized from.
PASSAGES_FILE = "passages.safetensors"


@dataclass(frozen=True)
class Provenance:
    """The training data of the saved model in `directory`. Its files are loaded once, on first use."""

    directory: Path

    @cached_property
    def _metadata(self) -> tuple[Bundle, Vocabulary]:
        return load_bundle(self.directory)

    @property
    def bundle(self) -> Bundle:
        """The model's settings and metrics."""
        return self._metadata[0]

    @cached_property
    def hashes(self) -> dict[str, np.ndarray]:
        """The passage hashes by split. Empty for a bundle of format 1 to 3 whose snapshot is deleted."""
        return _load_hashes(self.directory, self.bundle)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The fingerprint of the training dataset."""
        bundle, vocabulary = self._metadata
        passages = self.get_hashes(*SPLITS)
        return Fingerprint(passages, bundle.sample, frozenset(bundle.trained_clips), frozenset(vocabulary.tags))

    def has_same_dataset(self, hashed_dataset: HashedDataset) -> bool:
        """Return whether the model was trained on a version of `hashed_dataset`."""
        return self.fingerprint.matches(hashed_dataset.fingerprint)

    def get_hashes(self, *names: str) -> np.ndarray:
        """Get the union of the passage hashes under `names`, each of which is a split or `inherited`."""
        return merge_hashes(*(self.hashes[name] for name in names if name in self.hashes))

    def find_used_groups(self, hashed_dataset: HashedDataset) -> dict[str, Split]:
        """Map each group of `hashed_dataset` to `train` if the model was fitted on it, or `dev` if selected on it."""
        dataset = hashed_dataset.dataset
        passages = hashed_dataset.passages
        used_groups: dict[str, Split] = {}
        used_groups |= dict.fromkeys(find_matching_groups(dataset, passages, self.get_hashes("dev")), "dev")
        trained_groups = find_matching_groups(dataset, passages, self.get_hashes("train", "inherited"))
        if self.has_same_dataset(hashed_dataset):
            # A group whose text was rewritten, or that has none, is matched by its name or by any clip's name.
            named_groups = {dataset.clips[name].group for name in self.bundle.trained_clips if name in dataset.clips}
            named_groups.update(self.bundle.trained_groups)
            trained_groups |= named_groups - find_matching_groups(dataset, passages, self.get_hashes("dev", "test"))
        used_groups |= dict.fromkeys(trained_groups, "train")
        return used_groups

    def require_known_overlap(self, hashed_dataset: HashedDataset) -> None:
        """Raise `InputError` if `hashed_dataset` may be the training data with renamed clips, and `hashes` is empty."""
        if self.hashes:
            return
        fingerprint = hashed_dataset.fingerprint
        if self.fingerprint.has_same_cast(fingerprint) and not self.fingerprint.matches(fingerprint):
            message = (
                f"was trained on this cast under other clip names, and bundle format {self.bundle.format} does not "
                "record on which episodes; train it again"
            )
            raise InputError(message, self.directory)


def _load_hashes(directory: Path, bundle: Bundle) -> dict[str, np.ndarray]:
    """Load the passage hashes. For formats 1 to 3, which store none, compute them from the dataset's snapshot."""
    if bundle.format >= 4:
        return safetensors.numpy.load_file(directory / PASSAGES_FILE)
    workspace_root = directory.absolute().parents[1]
    snapshot = Ref(stage="read", key=bundle.hashes["tables"])
    if not ResultStore(workspace_root).has(snapshot):
        return {}
    return hash_splits(load_snapshot(workspace_root, snapshot, bundle.split))


def find_predictor_clips(provenance: Provenance, hashed_dataset: HashedDataset) -> frozenset[str]:
    """Find the clips of `hashed_dataset` that the personality predictor of `provenance` was fitted on."""
    dataset = hashed_dataset.dataset
    predictor = provenance.bundle.predictor
    used_groups = provenance.find_used_groups(hashed_dataset)
    dev_clips = predictor.dev_clips if predictor else ()
    fitted_splits = SPLITS[:2] if dev_clips else SPLITS[:1]
    names = {name for name, clip in dataset.clips.items() if used_groups.get(clip.group) in fitted_splits}
    if not provenance.hashes and used_groups:
        names.update(dev_clips)
    return frozenset(names)


def assign_model_splits(
    provenance: Provenance, hashed_dataset: HashedDataset, settings: SplitSettings
) -> dict[str, Split | None]:
    """Assign each clip a split. A group that the model of `provenance` used keeps the split it was used in."""
    if settings.fold is None and provenance.has_same_dataset(hashed_dataset):
        settings = provenance.bundle.split
    used_groups = provenance.find_used_groups(hashed_dataset)
    clips = assign_splits(hashed_dataset.dataset, settings).clips
    clip_splits: dict[str, Split | None] = {name: clip.split for name, clip in clips.items()}
    for name, clip in clips.items():
        if clip.group in used_groups:
            clip_splits[name] = used_groups[clip.group]
    return clip_splits


def select_split_questions(
    dataset: Dataset, clip_splits: Mapping[str, Split | None], split: Split | None, dataset_directory: Path
) -> list[Question]:
    """Select the questions whose clip is in `split` according to `clip_splits`, or all of them if `split` is None."""
    if split not in (None, *SPLITS):
        raise InputError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    questions = [question for question in dataset.questions if split in (None, clip_splits[question.clip])]
    if not questions:
        message = f"has no {split} question for this model; a group counts under the split that the model used it in"
        raise InputError(message, dataset_directory)
    return questions


def select_unseen_questions(directories: Iterable[Path], dataset: Dataset, split: Split) -> list[Question]:
    """Select the labelled questions of `split` from groups that none of the bundles in `directories` was fitted on.

    For the test split, groups that were a model's dev set are also excluded.
    """
    hashed_dataset = HashedDataset(dataset)
    excluded_groups = set[str]()
    for provenance in map(Provenance, directories):
        provenance.require_known_overlap(hashed_dataset)
        used_groups = provenance.find_used_groups(hashed_dataset)
        for group, used_split in used_groups.items():
            if used_split == "train" or split == "test":
                excluded_groups.add(group)
    questions = dataset.labelled(split)
    return [question for question in questions if dataset.clips[question.clip].group not in excluded_groups]
