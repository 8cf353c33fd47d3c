"""The `pictures` and `windows` option features, with tiny random video-text backbones."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from phmr.corpus.records import Clip, Dataset, Question
from phmr.corpus.settings import DatasetSettings
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.features.text.video_similarity import VideoTextSimilarity
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.recipe import WINDOW, Part, Recipe
from phmr.training.scenes import build_question_scenes
from phmr.training.settings import View

from fixtures import read_rows

TINY_TRANSFORMER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_backbone(model, tokenizer_directory, output_directory):
    model.save_pretrained(output_directory)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tokenizer_directory}/{name}", output_directory)
    return output_directory


def format_overrides(section, **settings):
    return [f"--set={section}.{name}={value}" for name, value in settings.items()]


@pytest.fixture
def xclip_directory(text_models, tmp_path):
    temporal_config = {"mit_hidden_size": 32, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    config = transformers.XCLIPConfig(
        text_config=TINY_TRANSFORMER | {"vocab_size": 200},
        vision_config=TINY_TRANSFORMER | temporal_config,
        projection_dim=32,
        prompt_layers=1,
        prompt_num_attention_heads=2,
    )
    torch.manual_seed(0)
    return save_backbone(transformers.XCLIPModel(config), text_models["text_encoder"], tmp_path / "xclip")


@pytest.fixture
def siglip_directory(text_models, tmp_path):
    text_config = TINY_TRANSFORMER | {"vocab_size": 200, "projection_size": 32, "initializer_range": 0.3}
    config = transformers.SiglipConfig(text_config=text_config, vision_config=dict(TINY_TRANSFORMER))
    torch.manual_seed(0)
    return save_backbone(transformers.SiglipModel(config), text_models["text_encoder"], tmp_path / "siglip")


def test_window_similarity_varies_with_local_xclip_weights(phmr, show, xclip_directory, text_models, tmp_path):
    overrides = format_overrides(
        "video", backbone_2d="none", backbone_3d="microsoft/xclip-base-patch32", weights_3d=xclip_directory
    )
    overrides += format_overrides(
        "model", reasoner="pretrained", evidence="windows", text_encoder=text_models["text_encoder"]
    )
    model_name = phmr("run", show, "--set=modalities=video", *overrides).json["model"]
    weights = safetensors.numpy.load_file(tmp_path / "workspace/models" / model_name / "given.safetensors")
    # The standardizer gives a constant feature a scale of zero.
    assert np.all(weights["standard.scale"] > 0)


def test_centered_similarity_varies_and_the_saved_model_reproduces_the_test_accuracy(
    phmr, show, siglip_directory, text_models, tmp_path
):
    overrides = format_overrides("video", backbone_2d="google/siglip2-base-patch16-224", weights_2d=siglip_directory)
    overrides += format_overrides(
        "model", reasoner="pretrained", evidence="pictures,rows", line_encoder=text_models["line_encoder"]
    )
    summary = phmr("run", show, "--set=modalities=video", *overrides).json
    weights = safetensors.numpy.load_file(tmp_path / "workspace/models" / summary["model"] / "given.safetensors")
    assert np.all(weights["standard.scale"][:6] > 0)
    phmr("predict", show, "--out", tmp_path / "out.jsonl")
    is_correct = []
    for prediction, question in zip(read_rows(tmp_path / "out.jsonl"), read_rows(show / "questions.jsonl")):
        if question["clip"] >= "ep06":  # The test split.
            is_correct.append(prediction["answer"] == question["answer"])
    assert np.mean(is_correct) == pytest.approx(summary["accuracy"]["test"])


@pytest.mark.parametrize(("encoding_version", "is_tied"), [(1, True), (2, False)])
def test_options_that_differ_past_the_token_limit_tie_only_in_version_1(
    encoding_version, is_tied, siglip_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(VideoTextSimilarity, "_find_weights", lambda self, part: str(siglip_directory))
    part = Part(key="siglip", label="google/siglip2-base-patch16-224 (custom)", width=32)
    features = FeatureSet(Recipe(parts=(part,)), {"clip": ClipRows("", 4, WINDOW, 4 * WINDOW, (0,))})
    table = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    runtime = Runtime(root=tmp_path / "workspace", settings=RuntimeSettings())
    similarity = VideoTextSimilarity(runtime, torch.device("cpu"), features, table, None, encoding_version)
    options = ("she waits " * 48 + "and opens the door", "she waits " * 48 + "and drinks tea")
    dataset = Dataset(DatasetSettings(), [Question("question", "clip", 6, 7, options)], [], {"clip": Clip("clip", "a")})
    scenes = build_question_scenes(dataset, dataset.questions, {"video": features}, View(modalities=("video",)))
    ((first, second),) = similarity.compute_similarity([options], scenes, is_centered=False)
    assert np.array_equal(first, second) == is_tied
