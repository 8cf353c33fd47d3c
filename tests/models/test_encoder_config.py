"""Encoders that declare a pooling or a prompt, encoder-decoder models, and the chance cosine."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from phmr.core.errors import InputError
from phmr.models import text_encoders
from phmr.models.text_encoders import SentenceEncoder

CPU = torch.device("cpu")
TEXT = "Ann sits down"
MODULES = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr(text_encoders, "select_inference_dtype", lambda device: torch.float32)


@pytest.fixture
def directory(text_models, tmp_path):
    return Path(shutil.copytree(text_models["text_encoder"], tmp_path / "encoder"))


def write_pooling(directory, pooling):
    (directory / "modules.json").write_text(json.dumps(MODULES))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))


@torch.no_grad()
def compute_last_layer(network, directory, text):
    ids = transformers.AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt")["input_ids"]
    return network.eval()(ids).last_hidden_state[0].numpy()


def encode_text(directory, encoding_version=2):
    return SentenceEncoder(str(directory), CPU, encoding_version=encoding_version).encode([TEXT])[TEXT]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.max(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_the_declared_pooling_is_used_from_version_2(directory, pooling, pool):
    write_pooling(directory, pooling)
    states = compute_last_layer(transformers.AutoModel.from_pretrained(directory), directory, TEXT)
    np.testing.assert_allclose(encode_text(directory).means[32:], pool(states), atol=1e-4)
    np.testing.assert_allclose(encode_text(directory, 1).means[32:], states.mean(0), atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("README.md", 'Each input text should start with "query: " or "passage: ".'),
        ("config_sentence_transformers.json", '{"prompts": {"query": "query: "}, "default_prompt_name": null}'),
        (
            "config_sentence_transformers.json",
            '{"prompts": {"a": "query: ", "query": "b"}, "default_prompt_name": "a"}',
        ),
    ],
)
def test_the_declared_prompt_is_prepended_and_is_not_among_the_tokens(directory, filename, content, include_prompt):
    unprompted = encode_text(directory)
    (directory / filename).write_text(content)
    write_pooling(directory, {"include_prompt": include_prompt})
    states = compute_last_layer(transformers.AutoModel.from_pretrained(directory), directory, f"query: {TEXT}")
    prompted = encode_text(directory)
    pooled_states = states if include_prompt else states[len("query:") :]
    np.testing.assert_allclose(prompted.means[32:], pooled_states.mean(0), atol=1e-4)
    assert np.array_equal(prompted.ids, unprompted.ids)
    assert np.array_equal(encode_text(directory, 1).means, unprompted.means)


@pytest.mark.parametrize("class_name", ["T5ForConditionalGeneration", "T5EncoderModel", "BartModel"])
def test_an_encoder_decoder_model_is_read_through_its_encoder(directory, class_name):
    torch.manual_seed(0)
    if class_name == "BartModel":
        config = transformers.BartConfig(
            vocab_size=200, d_model=32, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32
        )
    else:
        config = transformers.T5Config(vocab_size=200, d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=2)
    network = getattr(transformers, class_name)(config)
    network.get_input_embeddings().weight.data *= 1e6
    network.save_pretrained(directory)
    means = encode_text(directory).means
    np.testing.assert_allclose(means[32:], compute_last_layer(network.encoder, directory, TEXT).mean(0), atol=1e-3)
    assert np.abs(means).max() < np.finfo(np.float16).max


def test_unrelated_tokens_rarely_pass_the_chance_cosine_of_an_anisotropic_encoder(directory):
    network = transformers.AutoModel.from_pretrained(directory)
    network.encoder.layer[-1].output.LayerNorm.bias.data += 3
    network.save_pretrained(directory)
    encoder = SentenceEncoder(str(directory), CPU)
    first, second = (torch.tensor(states.states).float() for states in encoder.encode(["black mug", "winter"]).values())
    cosines = torch.cosine_similarity(first[:, None], second, dim=-1)
    assert cosines.min() > 0.3
    assert (cosines > encoder.chance_cosine).float().mean() < 0.1
    assert encoder.chance_cosine < 1
    assert SentenceEncoder(str(directory), CPU, encoding_version=1).chance_cosine == 0.3


def test_an_unknown_pooling_mode_is_refused(directory):
    write_pooling(directory, {"pooling_mode": "median"})
    with pytest.raises(InputError, match=r"'median'.*model\.line_encoder"):
        SentenceEncoder(str(directory), CPU, "model.line_encoder")
