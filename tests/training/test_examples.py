"""The encoding of questions: option features, long options, and the cached rows of each encoding version."""

import json
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

from phmr.core.errors import InputError
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.models.option_feature_specs import OPTION_FEATURES, Evidence
from phmr.models.reasoners import REASONERS
from phmr.models.settings import ModelSettings
from phmr.models.truncation import truncate_options
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions
from phmr.training.settings import View
from phmr.training.trainer import compute_logits

FILLER = "she walks down the long hall and waits "
SHORT_OPTIONS = ("she opens the door", "she drinks tea")
LONG_OPTIONS = (
    FILLER * 250 + "opens the door",
    FILLER * 250 + "drinks tea",
    FILLER * 120 + "laughs " + FILLER * 130 + "drinks tea",
    FILLER * 250,
)
VIEW = View(modalities=("dialogue", "behavior"))


def encode_options(workspace_root, options, **model_settings):
    """Return the examples of one question, and the sizes of a network for them."""
    lines = [Line(start, start + 1, text, "Ann") for start, text in enumerate([*SHORT_OPTIONS, FILLER * 9] * 2)]
    clip = Clip("clip", "clip", "train", lines, [replace(line, speaker=None) for line in lines])
    question = Question("question", "clip", 7, 8, options, 0, "Ann")
    dataset = Dataset(DatasetSettings(), [question], [Character("Ann", "ENFP")], {"clip": clip})
    settings = ModelSettings(**model_settings)
    runtime = Runtime(root=workspace_root, settings=RuntimeSettings(model=settings))
    encoder = Encoder(Lexicon(fit_vocabulary(dataset, 300), dataset.characters), settings, torch.device("cpu"))
    examples, _ = encode_questions(runtime, encoder, dataset, [question], VIEW, {})
    return examples, encoder.get_sizes(VIEW.modalities, examples)


def compute_option_feature(workspace_root, options, feature, **model_settings):
    examples, _ = encode_options(workspace_root, options, reasoner="pretrained", evidence=(feature,), **model_settings)
    return examples.evidence[0][0].numpy()


def test_every_option_feature_has_a_spec():
    assert list(OPTION_FEATURES) == list(get_args(Evidence))


@pytest.mark.parametrize("feature", OPTION_FEATURES)
def test_an_option_feature_needs_only_the_text_model_in_its_spec(feature, text_models, tmp_path):
    corrupt_directory = tmp_path / "corrupt"
    corrupt_directory.mkdir()
    (corrupt_directory / "config.json").write_text("corrupt")
    models = dict.fromkeys(("text_encoder", "language_model", "line_encoder"), str(corrupt_directory))
    required_setting = OPTION_FEATURES[feature].text_model
    if required_setting:
        models[required_setting] = text_models[required_setting]
    values = compute_option_feature(tmp_path / "workspace", SHORT_OPTIONS, feature, **models)
    assert len(values) == len(SHORT_OPTIONS)
    assert np.isfinite(values).all()


def test_truncation_keeps_different_options_different_in_any_order():
    generator = np.random.default_rng(0)
    for _ in range(20):
        options = [[7] * generator.integers(1, 3000) for _ in range(26)]
        for option in options[::2]:
            option[generator.integers(len(option))] = 8
        truncated = truncate_options(options, 64, 64)
        assert len(set(map(tuple, truncated))) == len(set(map(tuple, options)))
        assert max(map(len, truncated)) <= 128
        assert truncate_options(options[::-1], 64, 64) == truncated[::-1]


@pytest.mark.parametrize("reasoner", [name for name, spec in REASONERS.items() if spec.reads == "tokens"])
@pytest.mark.parametrize("encoding_version", [1, 2])
def test_options_that_differ_past_the_token_limit_tie_only_in_version_1(reasoner, encoding_version, tmp_path):
    examples, sizes = encode_options(tmp_path, LONG_OPTIONS, encoding_version=encoding_version)
    settings = ModelSettings(reasoner=reasoner)
    torch.manual_seed(0)
    (logits,) = compute_logits(settings.get_spec("reasoner").build(settings, sizes), examples).tolist()
    ties = [abs(first - second) < 1e-6 for first, second in combinations(logits, 2)]
    assert ties == [encoding_version == 1] * len(ties)


@pytest.mark.parametrize("feature", ["meaning", "style", "voice", "likelihood", "state"])
def test_cached_rows_do_not_tie_options_that_differ_past_the_token_limit(feature, text_models, tmp_path):
    for encoding_version, expected_count in [(1, 1), (2, len(LONG_OPTIONS)), (1, 1)]:
        values = compute_option_feature(
            tmp_path, LONG_OPTIONS, feature, encoding_version=encoding_version, **text_models
        )
        assert len(np.unique(values, axis=0)) == expected_count


@pytest.mark.parametrize("feature", ["style", "voice", "state"])
def test_rows_of_version_1_are_reused_where_the_encoding_is_unchanged(feature, text_models, tmp_path, monkeypatch):
    expected = compute_option_feature(tmp_path, SHORT_OPTIONS, feature, encoding_version=1, **text_models)
    for loader in (
        "option_features.get_sentence_encoder",
        "option_features._get_language_model",
        "line_table.get_sentence_encoder",
    ):
        monkeypatch.setattr(f"phmr.features.text.{loader}", None)
    assert np.array_equal(compute_option_feature(tmp_path, SHORT_OPTIONS, feature, **text_models), expected)


@pytest.mark.parametrize("feature", ["meaning", "echoes", "style", "voice"])
def test_rows_of_version_1_are_not_reused_for_a_model_with_a_prompt(feature, text_models, tmp_path):
    directory = Path(shutil.copytree(text_models["text_encoder"], tmp_path / "encoder"))
    (directory / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "query: "}}))
    encoders = {"text_encoder": str(directory), "line_encoder": str(directory)}
    old, new, old_again = (
        compute_option_feature(tmp_path / "workspace", SHORT_OPTIONS, feature, encoding_version=version, **encoders)
        for version in (1, 2, 1)
    )
    assert not np.array_equal(old, new)
    assert np.array_equal(old, old_again)


@pytest.mark.parametrize(("feature", "setting"), [("voice", "line_encoder"), ("style", "text_encoder")])
def test_a_load_error_names_the_setting(feature, setting, text_models, tmp_path):
    directory = Path(shutil.copytree(text_models[setting], tmp_path / "encoder"))
    (directory / "model.safetensors").write_bytes(b"corrupt")
    with pytest.raises(InputError, match=rf"model\.{setting}"):
        compute_option_feature(tmp_path / "workspace", SHORT_OPTIONS, feature, **{setting: str(directory)})
