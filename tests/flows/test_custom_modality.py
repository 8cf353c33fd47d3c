"""A custom modality: imported dense features with timestamps."""

import numpy as np
import pytest

import phmr as library
from phmr.stages.demo import make_show

from fixtures import read_rows, write_rows

TIMES = np.array([[0, 0.2], [0.2, 3.1], [3.5, 3.5], [4, 5], [7.25, 9]])


def make_random_features(clip_index):
    return np.random.default_rng(clip_index).random((5, 4))


def write_pose_features(output_directory, clip_count, make_features=make_random_features, times=TIMES):
    output_directory.mkdir(exist_ok=True)
    for index in range(clip_count):
        np.savez(output_directory / f"ep{index:02}.npz", features=make_features(index), times=times)
    return output_directory


def test_timestamps_are_preserved_and_masked_rows_affect_no_score(phmr, trained, show, tmp_path):
    def predict_with_perturbed_rows(row_indices):
        perturbation = np.isin(range(5), row_indices)[:, None] * range(4)
        write_pose_features(tmp_path / "pose", 8, lambda index: make_random_features(index) + perturbation)
        phmr("features", "import", tmp_path / "pose", "--modality=pose")
        phmr("predict", show, "--out", tmp_path / "out", "--overwrite")
        return read_rows(tmp_path / "out")

    phmr("features", "import", write_pose_features(tmp_path / "pose", 8), "--modality=pose")
    assert phmr("run", show).get_computed_counts() == {}
    summary = phmr("run", show, "--set=modalities=pose,video,dialogue").json
    assert next(iter(summary["test_accuracy"])) == "PRM, D+V+pose"

    # Rows 1 and 2 overlap this masked span.
    write_rows(show / "questions.jsonl", [row | {"start": 3, "end": 4} for row in read_rows(show / "questions.jsonl")])
    unperturbed_predictions = predict_with_perturbed_rows([])
    assert predict_with_perturbed_rows([1, 2]) == unperturbed_predictions
    assert predict_with_perturbed_rows([3]) != unperturbed_predictions

    phmr("features", "export", "--modality=pose", "--format=npz", "--out", tmp_path / "exported")
    assert np.load(tmp_path / "exported/ep00.npz")["times"].tolist() == TIMES.tolist()
    features = library.load_features(show, modality="pose", workspace=tmp_path / "workspace")
    assert features.times("ep01").tolist() == TIMES.tolist()


def test_a_model_learns_from_a_custom_modality(phmr, tmp_path):
    make_show(tmp_path / "show", episodes=30, video=False)
    # The demo's episodes cycle through four locations, which these features encode as one-hot vectors.
    write_pose_features(tmp_path / "pose", 30, lambda index: np.tile(np.eye(4)[index % 4], (5, 1)))
    phmr("features", "import", tmp_path / "pose", "--modality=pose")
    summary = phmr("run", tmp_path / "show", "--set=modalities=pose", "--set=train.epochs=10").json
    differences = {verdict["claim"]: verdict["difference"] for verdict in summary["verdicts"]}
    assert differences["Context, against options only"] > 0.1


@pytest.mark.parametrize(
    ("times", "modality", "expected_message"),
    [
        (TIMES[::-1], "pose", "in the order of the starts"),
        (TIMES * np.nan, "pose", "must be seconds"),
        (TIMES[:, 0], "pose", "`times` of (rows, 2)"),
        (TIMES, "dialogue", "is text"),
        (TIMES, "Pose!", "can't name a modality"),
    ],
)
def test_import_rejects_invalid_times_and_modality_names(phmr, tmp_path, times, modality, expected_message):
    feature_directory = write_pose_features(tmp_path / "p", 1, times=times)
    assert expected_message in phmr("features", "import", feature_directory, "--modality", modality, status=2).err


def test_run_rejects_an_unknown_modality(phmr, text_show):
    assert "has no modality called vidoe" in phmr("run", text_show, "--set=modalities=vidoe", status=2).err
