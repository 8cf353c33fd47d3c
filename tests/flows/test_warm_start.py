"""`start_from`, between two synthetic shows with the same behavior patterns and different casts."""

import pytest
import safetensors.numpy

from phmr.experiments.bundle import load_bundle
from phmr.stages.demo import make_show

from fixtures import BEHAVIOR_ONLY, make_set_options

pytestmark = pytest.mark.usefixtures("figure_stub")

# At these learning rates, training leaves the initial weights unchanged.
FROZEN_OPTIONS = make_set_options("train.learning_rate=1e-12", "train.fusion_learning_rate=1e-12", "train.epochs=1")


@pytest.fixture
def other_show(tmp_path):
    make_show(tmp_path / "other", episodes=20, video=False, seed=1)
    return tmp_path / "other"


def load_weights(tmp_path, model):
    return safetensors.numpy.load_file(tmp_path / "workspace/models" / model / "given.safetensors")


def get_token_id(tmp_path, model, token):
    vocabulary = load_bundle(tmp_path / "workspace/models" / model)[1]
    return vocabulary.pieces.index(token)


def test_weights_are_copied_by_name_and_embeddings_by_token(phmr, trained, other_show, tmp_path):
    arguments = ["run", other_show, BEHAVIOR_ONLY, *FROZEN_OPTIONS]
    start_option = f"--set=start_from={trained['model']}"
    new_model = phmr(*arguments, start_option).json["model"]
    old_weights = load_weights(tmp_path, trained["model"])
    new_weights = load_weights(tmp_path, new_model)
    assert new_weights["fusion.behavior.score.weight"] == pytest.approx(old_weights["fusion.behavior.score.weight"])
    old_id = get_token_id(tmp_path, trained["model"], "kitchen")
    new_id = get_token_id(tmp_path, new_model, "kitchen")
    assert old_id != new_id
    assert new_weights["embed.tokens.weight"][new_id] == pytest.approx(old_weights["embed.tokens.weight"][old_id])
    assert phmr(*arguments, start_option, "--dry-run").get_computed_counts() == {}
    assert "train" in phmr(*arguments, "--dry-run").get_computed_counts()


def test_head_weights_are_copied_by_option_feature(phmr, text_show, other_show, text_models, tmp_path):
    options = [BEHAVIOR_ONLY, "--set=model.reasoner=pretrained"]
    options += [f"--set=model.text_encoder={text_models['text_encoder']}"]
    old_model = phmr("run", text_show, *options, "--set=model.evidence=meaning").json["model"]
    options += [f"--set=start_from={old_model}", *FROZEN_OPTIONS]
    new_model = phmr("run", other_show, *options, "--set=model.evidence=wording").json["model"]
    old_weight = load_weights(tmp_path, old_model)["fusion.letters.weight"]
    new_weight = load_weights(tmp_path, new_model)["fusion.letters.weight"]
    assert abs(old_weight).max() > 1e-3
    assert new_weight[:, 8:] == pytest.approx(old_weight, abs=1e-6)
    assert new_weight[:, :8] == pytest.approx(0, abs=1e-6)


def test_a_source_model_is_rejected_if_incompatible_or_if_it_or_its_ancestor_saw_the_dataset(
    phmr, trained, small_show, other_show
):
    source_model = trained["model"]
    start_option = f"--set=start_from={source_model}"
    assert "would leak into the test split" in phmr("run", small_show, start_option, status=2).err
    assert "--set model.width=32" in phmr("run", other_show, start_option, "--set=model.width=16", status=2).err
    assert "--preset paper" in phmr("run", other_show, start_option, "--set=model.reasoner=fvta", status=2).err
    assert "not a model's directory" in phmr("run", other_show, "--set=start_from=models/3f9a", status=2).err

    derived_model = phmr("run", other_show, BEHAVIOR_ONLY, start_option, *FROZEN_OPTIONS).json["model"]
    assert phmr("models", "list").json["models"][-1]["bundle"]["started_from"] == source_model
    comparison = phmr("models", "compare", source_model, source_model, small_show, "--split=dev").json
    assert comparison["accuracy"][0] == pytest.approx(trained["accuracy"]["dev"])
    assert (
        "would leak into the test split" in phmr("run", small_show, f"--set=start_from={derived_model}", status=2).err
    )
