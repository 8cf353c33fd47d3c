"""The `best` predictor on unseen characters, in five folds: `python -m benchmarks.personality DATASET [OTHER...]`.

The predictor of the first fold, which is the default split, is also evaluated on the cast of each OTHER dataset.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np
import torch

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.speaker_documents import build_speaker_documents, slice_scene
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.splits import hash_to_split
from phmr.corpus.traits import TraitScheme, fit_trait_scheme
from phmr.evaluation.metrics import compute_calibration_error
from phmr.evaluation.statistics import compute_accuracy_interval
from phmr.features.text.line_table import LineTable, get_line_table
from phmr.importers.questions.genders import infer_genders
from phmr.models.predictors.profile import ProfilePredictor
from phmr.stages.workspace import Workspace
from phmr.training.profiles import fit_profiles, predict_profile_traits

_FOLD_COUNT = 5
_LINE_COUNTS = (1, 5, 20, 50, 150)
_ALL_LINES_LABEL = "All lines"


def _print_interval(label: str, values: np.ndarray, groups: Sequence[str]) -> None:
    interval = compute_accuracy_interval(values[None].astype(float), groups)
    bounds = f"{100 * interval.low:.1f} to {100 * interval.high:.1f}"
    print(f"{label}: {100 * interval.mean:.1f} ({bounds}), n = {len(values)}")


def _compute_hamming_losses(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return ((probabilities >= 0.5) != labels).mean(1)


def _print_calibration(probabilities: np.ndarray, labels: np.ndarray) -> None:
    confidences = np.maximum(probabilities, 1 - probabilities)
    is_correct = (probabilities >= 0.5) == labels
    errors = " ".join(f"{compute_calibration_error(*axis):.3f}" for axis in zip(confidences.T, is_correct.T))
    print(f"  mean confidence {confidences.mean():.2f}; calibration errors {errors}")


def _truncate_document(document: SpeakerExample, line_count: int) -> SpeakerExample:
    """Crop `document` to the middle of its scene, keeping at most `line_count` of the speaker's lines."""
    dialogue = document.scene.dialogue
    speaker_indices = [index for index, line in enumerate(dialogue) if line.speaker == document.name]
    offset = max(len(speaker_indices) - line_count, 0) // 2
    selected_indices = speaker_indices[offset : offset + line_count]
    start = selected_indices[0]
    stop = selected_indices[-1] + 1
    scene = slice_scene(document.scene, (stop - start) / len(dialogue), start / len(dialogue))
    return replace(document, scene=replace(scene, dialogue=dialogue[start:stop]))


def _infer_speaker_genders(documents: Sequence[SpeakerExample], line_table: LineTable) -> list[str | None]:
    """Infer each speaker's gender from the pronouns in behaviors that name only that character."""
    scenes = {id(document.scene): document.scene for document in documents}.values()
    mentions = []
    for scene in scenes:
        for behavior in scene.behaviors:
            characters = line_table.casts.get_name_matcher(scene.clip).find_all(behavior.text)
            if len(set(characters)) == 1:
                mentions.append((characters[0], behavior.text))
    genders = infer_genders(mentions)
    return [genders.get(document.key) for document in documents]


def _print_pairwise_accuracy(
    probabilities: np.ndarray, labels: np.ndarray, groups: Sequence[str], genders: np.ndarray
) -> None:
    """Print how often two characters of one group who differ on a dimension are ranked correctly on it."""
    same_group_pairs = [(i, j) for i, j in itertools.combinations(range(len(groups)), 2) if groups[i] == groups[j]]
    same_gender_pairs = [(i, j) for i, j in same_group_pairs if genders[i] and genders[i] == genders[j]]
    for label, pairs in {"one group": same_group_pairs, "one group and gender": same_gender_pairs}.items():
        is_correct = []
        pair_groups = []
        for i, j in pairs:
            for axis in np.flatnonzero(labels[i] != labels[j]):
                is_correct.append((probabilities[i, axis] > probabilities[j, axis]) == labels[i, axis])
                pair_groups.append(groups[i])
        _print_interval(f"Pairwise ranking accuracy within {label}", np.array(is_correct), pair_groups)


def _evaluate_transfer(
    directory: Path, runtime: Workspace, predictor: ProfilePredictor, scheme: TraitScheme, training_mean: np.ndarray
) -> None:
    """Print the Hamming loss of `predictor` and of the majority baseline on the dataset in `directory`."""
    dataset = read_valid_dataset(directory).dataset
    line_table = get_line_table(runtime, dataset, torch.device("cpu"), runtime.settings.model.line_encoder)
    types = dataset.types()
    documents = build_speaker_documents(dataset.clips.values(), line_table.casts, across_groups=True)
    documents = [document for document in documents if document.key in types]
    keys = [document.key for document in documents]
    probabilities = predict_profile_traits(predictor, documents, line_table)
    labels = np.array([scheme.encode(types[key]) for key in keys])
    _print_interval(str(directory), _compute_hamming_losses(probabilities, labels), keys)
    _print_interval("  majority baseline", _compute_hamming_losses(training_mean[None], labels), keys)
    print(" ", ", ".join(f"{key} {scheme.to_type(row)} ({types[key]})" for key, row in zip(keys, probabilities)))


def main(dataset: Path, *others: Path, workspace: Path = Path(".phmr")) -> None:
    """Print Hamming losses in percent with 95% intervals, unless a line names another metric."""
    runtime = Workspace.open(workspace, "best")
    parsed_dataset = read_valid_dataset(dataset).dataset
    scheme = fit_trait_scheme(parsed_dataset)
    line_table = get_line_table(runtime, parsed_dataset, torch.device("cpu"), runtime.settings.model.line_encoder)
    traits = {key: scheme.encode(gold_type) for key, gold_type in parsed_dataset.types().items()}
    shuffled_traits = dict(zip(traits, random.Random(0).sample(list(traits.values()), len(traits))))
    group_by_clip = {name: clip.group for name, clip in parsed_dataset.clips.items()}
    documents = build_speaker_documents(parsed_dataset.clips.values(), line_table.casts)
    documents = [document for document in documents if document.key in traits]
    groups = [group_by_clip[document.scene.clip] for document in documents]
    genders = np.array(_infer_speaker_genders(documents, line_table))
    labels = np.array([traits[document.key] for document in documents])
    shuffled_labels = np.array([shuffled_traits[document.key] for document in documents])

    predictions = defaultdict[str, np.ndarray](lambda: np.zeros_like(labels))
    predictors = []
    test_masks = []
    for fold in range(_FOLD_COUNT):
        is_test = np.array([hash_to_split(group, _FOLD_COUNT, fold) == "test" for group in groups])
        test_masks.append(is_test)
        train_documents = list(itertools.compress(documents, ~is_test))
        test_documents = list(itertools.compress(documents, is_test))
        predictor = fit_profiles(train_documents, traits, group_by_clip, line_table, 0).predictor
        predictors.append(predictor)
        predictions[_ALL_LINES_LABEL][is_test] = predict_profile_traits(predictor, test_documents, line_table)
        for count in _LINE_COUNTS:
            truncated = [_truncate_document(document, count) for document in test_documents]
            predictions[f"At most {count} lines"][is_test] = predict_profile_traits(predictor, truncated, line_table)
        predictions["Majority baseline"][is_test] = labels[~is_test].mean(0)
        for gender in set(genders):
            has_gender = genders == gender
            predictions["Majority baseline by gender"][is_test & has_gender] = labels[~is_test & has_gender].mean(0)
        control = fit_profiles(train_documents, shuffled_traits, group_by_clip, line_table, 0).predictor
        predictions["Shuffled labels"][is_test] = predict_profile_traits(control, test_documents, line_table)
        predictions["Shuffled labels, majority baseline"][is_test] = shuffled_labels[~is_test].mean(0)

    for name, probabilities in predictions.items():
        targets = shuffled_labels if name.startswith("Shuffled") else labels
        _print_interval(name, _compute_hamming_losses(probabilities, targets), groups)
        _print_calibration(probabilities, targets)
    probabilities = predictions[_ALL_LINES_LABEL]
    first_fold_losses = _compute_hamming_losses(probabilities, labels)[test_masks[0]]
    _print_interval("First fold only", first_fold_losses, list(itertools.compress(groups, test_masks[0])))
    dimension_losses = 100 * ((probabilities >= 0.5) != labels).mean(0)
    print("By dimension:", dict(zip(scheme.axes, dimension_losses.round(1).tolist())))
    _print_pairwise_accuracy(probabilities, labels, groups, genders)
    for directory in others:
        _evaluate_transfer(directory, runtime, predictors[0], scheme, labels[~test_masks[0]].mean(0))


if __name__ == "__main__":
    cyclopts.run(main)
