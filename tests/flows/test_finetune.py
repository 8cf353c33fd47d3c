"""Reasoners that read examples, through the flows and the bundles."""

import pytest

import phmr as library

from fixtures import BEHAVIOR_ONLY, make_set_options

pytestmark = pytest.mark.usefixtures("figure_stub")

RULE_SOURCE = """
import torch
import phmr

class Overlap(phmr.Reasoner):
    reads = "examples"

    def __init__(self, *, settings, sizes):
        super().__init__()

    def score(self, batch):
        scores = torch.zeros(batch.options.mask.shape[:2])
        for row, example in zip(scores, batch.examples):
            context = " ".join(line.text for line in example.lines).split()
            for index, option in enumerate(example.options):
                row[index] = sum(map(context.count, option.split())) + len(option) / 100
        return scores
"""


def get_test_accuracy(model, directory):
    probabilities = model.predict(directory, split="test")
    questions = library.load_dataset(directory).labelled("test")
    correct = [probabilities[q.id].index(max(probabilities[q.id])) == q.answer for q in questions]
    return sum(correct) / len(correct)


def test_a_finetuned_model_is_saved_and_predicts_what_the_run_reported(phmr, text_show, text_models, tmp_path):
    model_settings = {"reasoner": "transformer", "transformer": text_models["text_encoder"], "with_evidence": "true"}
    model_settings |= {"evidence": "fit", "line_encoder": text_models["line_encoder"], "context_tokens": 40}
    options = make_set_options(*(f"model.{name}={value}" for name, value in model_settings.items()))
    summary = phmr("run", text_show, BEHAVIOR_ONLY, *options).json
    assert "Transformer, B, no personality" in summary["test_accuracy"]
    model = library.load_model(workspace=tmp_path / "workspace")
    assert get_test_accuracy(model, text_show) == pytest.approx(summary["accuracy"]["test"])
    assert sum(model.ask(["Ana waves.", "Ana laughs."], person="Ana").probabilities) == pytest.approx(1)
    assert phmr("retrain", text_show, BEHAVIOR_ONLY, *options).get_computed_counts() == {}


def test_a_custom_reasoner_without_parameters_is_scored_and_saved(phmr, text_show, tmp_path):
    (tmp_path / "rule.py").write_text(RULE_SOURCE)
    reference = f"{tmp_path}/rule.py:Overlap"
    assert phmr("models", "check", reference).json["breaches"] == []
    summary = phmr("run", text_show, BEHAVIOR_ONLY, f"--set=model.reasoner={reference}").json
    assert summary["stages"]["train"]["computed"] == 3
    model = library.load_model(workspace=tmp_path / "workspace", overrides={"code": reference})
    assert len(model.predict(text_show)) == 96


def test_without_controls_only_the_main_reasoner_is_trained(phmr, text_show):
    result = phmr("run", text_show, "--set=controls=false")
    assert result.get_computed_counts() == dict.fromkeys(["read", "audit", "tokenizer", "train", "bundle", "report"], 1)
    assert [verdict["claim"] for verdict in result.json["verdicts"]] == ["The model, against the longest option"]
    assert "no personality predictor" in phmr("predict", text_show, "--out=out", "--types=predicted", status=2).err
