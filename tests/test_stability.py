"""What no release may change: the keys of stored features and plugins, and the predictions of saved models."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import phmr
from phmr.core.plugins import PluginReference
from phmr.corpus.splits import hash_to_split
from phmr.features.extractors import EXTRACTABLE
from phmr.stages.workspace import Workspace

from fixtures import read_rows

SAMPLES = sorted((Path(__file__).parent / "store/samples").iterdir())
TEXT_MODELS = ("text_encoder", "language_model", "line_encoder", "transformer")
FEATURE_KEYS = {
    ("paper", "video"): ["e0be9f1fc5756675681f8a2bc53a10a4", "1eb7b5c6d5d3329c4bf1005a1f33de77"],
    ("best", "video"): ["3d379c3ef8ab0cde3fd869468f95a38b"],
    ("demo", "video"): ["ed283c1b07b239f88f32aeea561198b8", "279220b607a3d548982a3bb12a11f6ca"],
    ("paper", "audio"): ["fe9c2681e81140a41c2c805493805712"],
}
PLUGIN_FILES = {
    "plugin.py": "import helper\n\nDATA_FILES = ['words.txt']\n\n\nclass Model:\n    pass\n",
    "helper.py": "WIDTH = 8\n",
    "words.txt": "one two\n",
}


@pytest.mark.parametrize(("preset", "modality"), FEATURE_KEYS)
def test_feature_keys_are_those_of_the_release(preset, modality, tmp_path):
    workspace = Workspace.open(tmp_path, preset, overrides={"audio.encoder": f"openai/whisper-base@{'a' * 40}"})
    identities = EXTRACTABLE[modality].identities(workspace, False)
    assert [key for key, _ in identities] == FEATURE_KEYS[preset, modality]


def test_the_hash_of_a_plugin_is_that_of_the_release(tmp_path):
    for name, content in PLUGIN_FILES.items():
        (tmp_path / name).write_text(content)
    assert PluginReference.parse(f"{tmp_path}/plugin.py:Model").load().code_hash == "0c93f9a0733ca8df1a200273d22f1dc0"


def test_default_splits_are_those_of_the_release():
    assert [hash_to_split(f"ep{number}") for number in range(8)] == [
        "train",
        "train",
        "train",
        "dev",
        "train",
        "train",
        "test",
        "train",
    ]


def assert_same_predictions(model, dataset_directory, expected_directory, tolerance):
    for types in ("given", "predicted"):
        expected = {row["id"]: row["probabilities"] for row in read_rows(expected_directory / f"{types}.jsonl")}
        actual = model.predict(dataset_directory, types)
        np.testing.assert_allclose([actual[name] for name in expected], list(expected.values()), atol=tolerance)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_champion_predicts_as_it_did(sample, tmp_path):
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    assert_same_predictions(phmr.load_model(workspace=tmp_path / "workspace"), tmp_path / "show", sample, 1e-5)


@pytest.mark.parametrize("sample", [path for path in SAMPLES if (path / "best").exists()], ids=lambda path: path.name)
def test_a_stored_best_model_predicts_as_it_did_from_its_stored_text_vectors(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # The text models then run in float32, as they did.
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    best, manifests = tmp_path / "best", tmp_path / "workspace/store/text/manifests"
    stored_manifests = sorted(manifests.glob("*"))
    overrides = {f"model.{name}": best / name for name in TEXT_MODELS if (best / name).exists()}
    model = phmr.load_model(best / "model", workspace=tmp_path / "workspace", overrides=overrides)
    assert_same_predictions(model, tmp_path / "show", best, 1e-3)
    if stored_manifests:
        assert sorted(manifests.glob("*")) == stored_manifests
