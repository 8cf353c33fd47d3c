import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from phmr.core.errors import InputError
from phmr.models import text_encoders
from phmr.models.text_encoders import LanguageModel, SentenceEncoder

CPU = torch.device("cpu")
SHAPE = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.15}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
LINEAR_ATTENTION = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
LINEAR_ATTENTION |= {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
# The attention windows are longer than the probe of `find_tree_token_limit`, and shorter than the long prompt.
FAMILIES = {
    "llama": ATTENTION,
    "gemma": ATTENTION,
    "gemma2": ATTENTION | {"final_logit_softcapping": 2.0},
    "gemma3_text": ATTENTION | {"sliding_window": 100},
    "mistral": ATTENTION | {"sliding_window": 100},
    "granite": ATTENTION | {"logits_scaling": 8.0},
    "gpt_neo": {"num_heads": 2, "attention_types": [[["global", "local"], 1]], "window_size": 100},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": ATTENTION | LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
    "bloom": {"n_head": 2},
    "mpt": {"n_heads": 2},
    "mamba": {},
}
OPTIONS = ["Bo leaves the room", "Ann sits down", "Ann sings", "Bo leaves the room"]
PROMPTS = ["What happens:", "Ann: Where is my cup? Bo: In the sink. " * 6]


def save_language_model(family, directory, text_models):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(text_models["language_model"]).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_continuation_scores_match_a_standard_forward_pass(
    family, dtype, tolerance, tmp_path, text_models, monkeypatch
):
    monkeypatch.setattr(text_encoders, "select_inference_dtype", lambda device: dtype)
    model = LanguageModel(save_language_model(family, tmp_path, text_models), CPU)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    for prompt in PROMPTS:
        prompt_ids = model.tokenizer(prompt)["input_ids"]
        continuations = model.score_continuations(prompt, OPTIONS)
        for option, (log_probabilities, mean_state) in zip(OPTIONS, continuations, strict=True):
            option_ids = model.tokenizer(option)["input_ids"]
            ids = torch.tensor([prompt_ids + option_ids])
            logits = reference(ids).logits[0, len(prompt_ids) - 1 : -1].float()
            expected = logits.log_softmax(-1)[range(len(option_ids)), option_ids]
            states = reference.base_model(ids).last_hidden_state[0, len(prompt_ids) :].float()
            np.testing.assert_allclose(log_probabilities, expected, atol=tolerance)
            np.testing.assert_allclose(mean_state, states.mean(0), atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_network_that_supports_tree_masks_scores_all_options_in_one_pass(dtype, text_models, monkeypatch):
    monkeypatch.setattr(text_encoders, "select_inference_dtype", lambda device: dtype)
    model = LanguageModel(text_models["language_model"], CPU)
    passes = []
    model.network.register_forward_hook(lambda *arguments: passes.append(arguments))
    model.score_continuations(PROMPTS[1], OPTIONS)
    assert len(passes) == 1


def test_a_truncated_weights_file_raises_an_input_error(text_models, tmp_path):
    weights = Path(shutil.copytree(text_models["text_encoder"], tmp_path / "truncated"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"^could not load .*model\.text_encoder.*DIRECTORY"):
        SentenceEncoder(str(weights.parent), CPU)


def test_an_at_sign_marks_a_revision_except_in_a_directory_name(text_models, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    revision = "a" * 40
    shutil.copytree(text_models["text_encoder"], tmp_path / "models--some--encoder" / "snapshots" / revision)
    with pytest.raises(InputError, match="could not load"):
        SentenceEncoder(f"some/encoder@{revision}", CPU)  # The cache may lack its pooling configuration.
    (tmp_path / "models--some--encoder" / "snapshots" / revision / "README.md").touch()
    directory = shutil.copytree(text_models["text_encoder"], tmp_path / "me@work")
    by_name, by_directory = (
        SentenceEncoder(name, CPU).encode(["Hi"])["Hi"].means for name in (f"some/encoder@{revision}", str(directory))
    )
    assert np.array_equal(by_name, by_directory)
