import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import phmr as library

from fixtures import read_rows, write_rows

DEMO_ARGUMENTS = {"preset": "demo", "overrides": {"video.backbone_3d": "none"}}
OPTIONS = ["Ana waves.", "Ana laughs in the garden."]


@pytest.fixture
def model(trained, tmp_path):
    return library.load_model(workspace=tmp_path / "workspace")


def test_tour_example_runs(trained, show, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "workspace").rename(".phmr")
    table = runpy.run_path(str(Path(__file__).parents[2] / "examples/tour.py"))["table"]
    assert list(table.index) == ["PRM, D", "PRM, D, no personality"]
    assert table["Accuracy"].dtype == float
    assert "of 6 video windows" in capsys.readouterr().out


def test_loaders_do_not_import_prefect(trained, show, tmp_path):
    program = f"""
import sys, phmr
phmr.load_dataset("show"), phmr.load_features("show", workspace="workspace", **{DEMO_ARGUMENTS})
phmr.load_model(workspace="workspace").ask({OPTIONS})
print("prefect" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "False\n"


def test_loaded_features_and_times_equal_the_export(phmr, trained, show, tmp_path):
    features = library.load_features(show, workspace=tmp_path / "workspace", **DEMO_ARGUMENTS)
    phmr("features", "export", "--format=npz", "--out", tmp_path / "out", "--from", show)
    with np.load(tmp_path / "out/ep03.npz") as exported:
        np.testing.assert_equal(tuple(features["ep03"]), (exported["features"], exported["times"]))
    assert (len(features), "ep99" in features, features.get("ep99")) == (8, False, None)


def test_load_features_rejects_dataset_without_videos(text_show, tmp_path):
    with pytest.raises(library.InputError, match="has no videos"):
        library.load_features(text_show, workspace=tmp_path / "workspace")


def test_load_dataset_returns_an_independent_copy(text_show):
    library.load_dataset(text_show).questions.clear()
    assert len(library.load_dataset(text_show).labelled("test")) == 24


def test_ask_matches_predict_for_the_same_question(model, text_show):
    assert_ask_matches_predict(model, text_show)


def test_ask_does_not_write_to_the_feature_store(server, text_show, text_models, tmp_path):
    overrides = {
        "model": {"reasoner": "pretrained", **text_models},
        "train.epochs": 3,
        "train.fusion_learning_rate": 0.02,
    }
    library.run(text_show, workspace=tmp_path / "workspace", overrides=overrides)
    model = library.load_model(workspace=tmp_path / "workspace")
    store = tmp_path / "workspace/store"
    paths_before = set(store.rglob("*"))
    model.ask(OPTIONS, before=["Bo: Something new."])
    assert paths_before and set(store.rglob("*")) == paths_before
    assert_ask_matches_predict(model, text_show, 0.01)


def assert_ask_matches_predict(model, text_show, tolerance=None):
    person, speaker = (character.name for character in model.characters[:2])
    options = [f"{person} joins others.", f"{person} slips behind."]
    question = {"id": "q", "clip": "new", "start": 6, "end": 9, "options": options, "person": person}
    write_rows(text_show / "questions.jsonl", [question])
    write_rows(
        text_show / "behaviors.jsonl", [{"clip": "new", "start": 0, "end": 3, "text": f"{speaker} stirs a pot."}]
    )
    utterance = {"clip": "new", "speaker": speaker, "text": "In fact: no."}
    write_rows(text_show / "dialogue.jsonl", [utterance | {"start": start, "end": start + 3} for start in (3, 9)])
    line = f"{speaker}: In fact: no."
    prediction = model.ask(options, person=person, before=[f"{speaker} stirs a pot.", line], after=[line])
    assert prediction.probabilities == pytest.approx(model.predict(text_show)["q"], abs=tolerance)
    assert prediction.probabilities != pytest.approx(model.ask(options, person=person).probabilities)


def test_ask_reports_ignored_modalities(phmr, text_show, tmp_path):
    phmr("run", text_show, "--set=modalities=behavior", "--set=train.epochs=1")
    model = library.load_model(workspace=tmp_path / "workspace")
    assert model.ask(OPTIONS, before=["Bo waves."]).notes == []
    with_dialogue = model.ask(OPTIONS, before=["Bo: Hi."])
    assert with_dialogue.probabilities == model.ask(OPTIONS).probabilities
    assert "doesn't use dialogue" in with_dialogue.notes[0]


def test_ask_reports_missing_modalities_and_unknown_person(model):
    assert " ".join(model.ask(OPTIONS, person="Ana").notes).count("video") == 1
    assert "doesn't know Ana" in model.ask(OPTIONS, person="Ana").notes[-1]
    as_enfp = model.ask(OPTIONS, person="Ana", before="Bo: Hi.", traits="enfp")
    as_istj = model.ask(OPTIONS, person="Ana", before="Bo: Hi.", traits="ISTJ")
    assert as_enfp.probabilities != as_istj.probabilities
    assert len(as_enfp.notes) == 1


@pytest.mark.parametrize(
    ("options", "arguments", "expected_message"),
    [
        (["Only one."], {}, "2 to 26 options"),
        ("Ana waves.", {}, "2 to 26 options"),
        (["Ana waves.", " "], {}, "option B is empty"),
        (OPTIONS, {"person": "Ana", "traits": "XXXX"}, "MBTI types"),
        (OPTIONS, {"person": "Ana", "traits": 5}, "takes MBTI `traits`: a type such as"),
        (OPTIONS, {"person": "Ana", "traits": {"openness": 0.9}}, "takes MBTI `traits`: a type such as"),
        (OPTIONS, {"traits": "INTJ"}, "need a `person`"),
        (OPTIONS, {"before": ["x" * 10_001]}, "longer than the limit"),
    ],
)
def test_ask_rejects_invalid_question(model, options, arguments, expected_message):
    with pytest.raises(library.InputError, match=expected_message):
        model.ask(options, **arguments)


def test_result_tables_contain_numeric_values(finished_run):
    tables = finished_run[1].json["tables"]
    assert {type(row[name]) for row in tables["verdicts"] for name in ("Difference", "p")} == {float}
    assert tables["accuracy"][0]["Accuracy"] == pytest.approx(100 * finished_run[1].json["accuracy"]["test"])


def test_forecasting_model_ignores_lines_after_the_masked_span(phmr, show, tmp_path):
    def predict_probabilities(types):
        phmr("predict", show, "--out", tmp_path / "out", "--overwrite", "--types", types)
        return [row["probabilities"] for row in read_rows(tmp_path / "out")]

    def rewrite_lines(should_rewrite):
        for table in ("dialogue.jsonl", "behaviors.jsonl"):
            rows = read_rows(show / table)
            write_rows(show / table, [row | {"text": "Hey everyone."} if should_rewrite(row) else row for row in rows])

    run_summary = phmr("run", show, "--set=forecast=true").json
    assert "from before the masked span" in Path(run_summary["report"]).read_text(encoding="utf-8")
    write_rows(show / "questions.jsonl", [row | {"start": 3, "end": 4} for row in read_rows(show / "questions.jsonl")])
    expected = [predict_probabilities("given"), predict_probabilities("predicted")]
    rewrite_lines(lambda row: row["end"] > 3)
    assert [predict_probabilities("given"), predict_probabilities("predicted")] == expected
    rewrite_lines(lambda row: True)
    assert predict_probabilities("given") != expected[0]
    prediction = library.load_model(workspace=tmp_path / "workspace").ask(OPTIONS, after=["Bo: Bye."])
    assert "`after` was ignored" in prediction.notes[-1]


def test_compare_reports_accuracy_difference_and_disagreements(phmr, trained, show, tmp_path):
    second_run = phmr("run", show, "--set=train.seed=5", "--set=modalities=behavior").json
    comparison = phmr("models", "compare", trained["model"][:6], second_run["model"], show).json
    assert comparison["accuracy"] == pytest.approx([trained["accuracy"]["test"], second_run["accuracy"]["test"]])
    difference = comparison["difference"]
    disagreements = comparison["disagreements"]
    assert (
        difference["low"] < difference["mean"] == pytest.approx(comparison["accuracy"][0] - comparison["accuracy"][1])
    )
    net_win_count = sum(
        (row["chosen"][0] == row["answer"]) - (row["chosen"][1] == row["answer"]) for row in disagreements
    )
    assert disagreements and net_win_count / comparison["questions"] == pytest.approx(difference["mean"])
    assert (
        disagreements[0]["id"] in phmr("models", "compare", trained["model"], second_run["model"], show, json=False).out
    )

    (show / "clips.csv").write_text((show / "clips.csv").read_text().replace("ep00,train", "ep00,test"))
    self_comparison = phmr("models", "compare", second_run["model"], second_run["model"], show).json
    assert (self_comparison["questions"], self_comparison["disagreements"], self_comparison["verdict"]) == (
        24,
        [],
        "can't tell",
    )
    assert "Excluded 12 test questions" in json.dumps(self_comparison["notes"])
