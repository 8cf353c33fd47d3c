"""The `best` preset on dense features that identify each clip's object, in a space unrelated to any text model."""

import random
from dataclasses import replace

import numpy as np
import pytest

import phmr as library
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings

from fixtures import make_set_options, run_cli

OBJECTS = ["kite", "drum", "lamp", "boots", "vase", "harp"]
CLIP_COUNT = 90
# A dev clip and a test clip, both with the object "lamp".
HELD_OUT_CLIP_INDICES = (8, 14)


def write_dataset(output_directory, held_out_text=None):
    """Write one question per clip. `held_out_text` replaces the behavior text of `HELD_OUT_CLIP_INDICES`."""
    generator = random.Random(0)
    clips = {}
    questions = []
    for index in range(CLIP_COUNT):
        name = f"c{index:02}"
        gold_answer = OBJECTS[index % 6]
        split = ("train", "dev", "test")[index // 6 % 3]
        behavior = held_out_text if held_out_text and index in HELD_OUT_CLIP_INDICES else gold_answer
        clips[name] = Clip(name, name, split, behaviors=[Line(0, 1, behavior)])
        distractors = generator.sample([other for other in OBJECTS if other != gold_answer], 3)
        options = generator.sample([gold_answer, *distractors], 4)
        questions.append(Question(name, name, 2, 3, tuple(options), options.index(gold_answer)))
    output_directory.mkdir()
    write_tables(Dataset(DatasetSettings(), questions, [], clips), output_directory)
    return output_directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("projection") / "workspace"


@pytest.fixture(scope="module")
def cli_options(server, workspace, tmp_path_factory, text_models):
    """Import noisy one-hot `pose` features into `workspace`, and return the options that train on them."""
    feature_directory = tmp_path_factory.mktemp("pose")
    generator = np.random.default_rng(0)
    times = np.arange(5)[:, None] + [0, 1]
    for index in range(CLIP_COUNT):
        features = np.eye(12)[index % 6] + generator.normal(0, 0.1, (5, 12))
        np.savez(feature_directory / f"c{index:02}.npz", features=features, times=times)
    overrides = [f"model.line_encoder={text_models['line_encoder']}", "model.evidence=rows", "modalities=pose"]
    options = ["--workspace", workspace, "--preset", "best", "--json", *make_set_options(*overrides)]
    run_cli("features", "import", feature_directory, "--modality=pose", *options)
    return options


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("objects") / "show")


@pytest.fixture(scope="module")
def summary(dataset_directory, cli_options):
    return run_cli("run", dataset_directory, *cli_options).json


def test_options_are_matched_with_dense_features_in_a_run_and_a_saved_model(
    summary, dataset_directory, workspace, tmp_path
):
    dataset = library.load_dataset(dataset_directory)
    model = library.load_model(summary["model"], workspace=workspace)

    def compute_test_accuracy(directory):
        scores = model.predict(directory)
        return np.mean([np.argmax(scores[question.id]) == question.answer for question in dataset.labelled("test")])

    assert summary["accuracy"]["test"] > 0.9
    assert compute_test_accuracy(dataset_directory) == pytest.approx(summary["accuracy"]["test"])

    # Pairing each question with the next clip's features removes the gain.
    shifted_questions = []
    for question in dataset.questions:
        next_index = (int(question.clip[1:]) + 1) % CLIP_COUNT
        shifted_questions.append(replace(question, clip=f"c{next_index:02}"))
    (tmp_path / "shifted").mkdir()
    write_tables(replace(dataset, questions=shifted_questions), tmp_path / "shifted")
    assert compute_test_accuracy(tmp_path / "shifted") < 0.45


def test_the_projection_is_not_fitted_on_dev_or_test_text(summary, cli_options, workspace, tmp_path):
    original_model = summary["model"]
    edited_model = run_cli("run", write_dataset(tmp_path / "edited", "drum"), *cli_options).json["model"]
    assert edited_model != original_model
    expected_weights = (workspace / "models" / original_model / "matchers.safetensors").read_bytes()
    assert (workspace / "models" / edited_model / "matchers.safetensors").read_bytes() == expected_weights
