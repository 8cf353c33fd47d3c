"""Every registered model satisfies the contract, and the check detects each kind of violation."""

import pytest

from phmr.evaluation.contract import check_network
from phmr.models.predictors import PREDICTORS
from phmr.models.reasoners import REASONERS
from phmr.stages.workspace import Workspace

SOURCE = """
import torch
import phmr

class Broken(phmr.Reasoner):
    def __init__(self, *, settings, sizes):
        super().__init__()
        self.embed = phmr.Embedder(sizes=sizes, width=8)

    def score(self, batch):
        options = phmr.masked_mean(self.embed.options(batch.options), batch.options.mask)
        lines, mask = self.embed.stream("dialogue", batch), batch.streams["dialogue"].mask
        context = phmr.masked_mean(lines, mask)
        {fault}
        return (options * context[:, None]).sum(-1)
"""


def check_model(role, name, text_models, tmp_path, **changes):
    settings = {role: name, "width": 16, "word_match": True, "transformer": text_models["text_encoder"], **text_models}
    settings["context_tokens"] = 300  # The tiny tokenizer has one token per character.
    return check_network(Workspace.open(tmp_path, overrides={"model": settings | changes}), role)


@pytest.mark.parametrize("name", REASONERS)
def test_a_registered_reasoner_satisfies_the_contract_and_uses_every_modality(
    name, text_models, generative_models, tmp_path
):
    result = check_model("reasoner", name, text_models, tmp_path, llm=generative_models["vision_language"])
    assert (result.breaches, result.ignores) == ([], [])


@pytest.mark.parametrize("name", [name for name, spec in PREDICTORS.items() if spec.reads != "parts"])
def test_a_registered_predictor_satisfies_the_contract(name, text_models, tmp_path):
    result = check_model("predictor", name, text_models, tmp_path)
    assert (result.breaches, result.ignores) == ([], ["video"] if name == "pretrained" else [])


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("context = lines.mean(1)", "apply every mask"),
        ("context = context + context.mean(0)", "The masked span affects a score"),
        ("options = options.cumsum(1)", "The order of the options"),
        ("context = context + torch.rand(8)", "not deterministic"),
        ("context = (lines * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)", "with no context"),
        ("context = context + self.embed.people(batch.people)[:, 0]", "broken.py:14 raised AttributeError"),
        ("options = options * 0", "the same score"),
        ("options = options[:, 0]", "finite logits of the expected shape"),
    ],
)
def test_each_contract_violation_is_reported(phmr, tmp_path, fault, expected_message):
    (tmp_path / "broken.py").write_text(SOURCE.format(fault=fault))
    result = phmr("models", "check", f"{tmp_path}/broken.py:Broken", status=1).json
    assert expected_message in " ".join(result["breaches"])


def test_the_ignored_inputs_of_a_valid_reasoner_are_listed(phmr, tmp_path):
    (tmp_path / "valid.py").write_text(SOURCE.format(fault=""))
    output = phmr("models", "check", f"{tmp_path}/valid.py:Broken", json=False).out
    assert "It ignores video, behavior, personality." in output
