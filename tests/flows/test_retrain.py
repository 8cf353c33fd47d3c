"""`phmr retrain`: promotion, rollback, and the handling of incomplete data."""

import os
import random
import shutil

import pytest

from phmr.corpus.splits import hash_to_split
from phmr.stages.demo import make_show

from fixtures import BEHAVIOR_ONLY, make_video, read_rows, write_rows

pytestmark = pytest.mark.usefixtures("figure_stub")


def test_a_first_model_at_chance_is_not_promoted(phmr, text_show):
    generator = random.Random(0)
    rows = [row | {"answer": generator.randrange(4)} for row in read_rows(text_show / "questions.jsonl")]
    write_rows(text_show / "questions.jsonl", rows)
    summary = phmr("retrain", text_show, BEHAVIOR_ONLY, "--set=retrain.margin=-1").json
    assert (summary["promoted"], summary["champion"]) == (False, None)
    assert "not significantly above chance" in summary["decision"]["reason"]


def test_a_user_file_named_latest_is_not_overwritten(phmr, text_show, tmp_path):
    latest_path = tmp_path / "workspace/models/latest"
    latest_path.parent.mkdir(parents=True)
    latest_path.write_text("run-17")
    model = phmr("run", text_show, BEHAVIOR_ONLY).json["model"]
    assert phmr("predict", text_show, "--out", tmp_path / "out.jsonl").json["model"] == model
    assert latest_path.read_text() == "run-17"


@pytest.mark.usefixtures("any_model_is_eligible")
def test_a_worse_challenger_is_rejected_and_rollback_restores_predictions(phmr, tmp_path):
    show = tmp_path / "show"
    output_path = tmp_path / "out.jsonl"
    make_show(show, episodes=30, video=False)

    def run_retrain(*options):
        return phmr("retrain", show, "--set=train.epochs=6", BEHAVIOR_ONLY, *options)

    def predict_bytes():
        phmr("predict", show, "--out", output_path, "--overwrite")
        return output_path.read_bytes()

    first_summary = run_retrain("--set=train.epochs=20").json
    assert (first_summary["promoted"], first_summary["decision"]["reason"]) == (True, "the first model")
    champion_predictions = predict_bytes()
    cached_result = run_retrain("--set=train.epochs=20")
    assert cached_result.get_computed_counts() == {}
    assert (cached_result.json["promoted"], cached_result.json["decision"]) == (False, None)

    generator = random.Random(0)
    rows = read_rows(show / "questions.jsonl")
    for row in rows:
        if hash_to_split(row["clip"]) == "train":
            row["answer"] = generator.randrange(4)
    write_rows(show / "questions.jsonl", rows)
    worse_summary = run_retrain().json
    assert (worse_summary["promoted"], worse_summary["champion"]) == (False, first_summary["model"])
    assert worse_summary["decision"]["difference"][0] < 0
    assert predict_bytes() == champion_predictions

    assert run_retrain("--set=retrain.margin=-1").json["promoted"]
    assert predict_bytes() != champion_predictions
    assert phmr("models", "rollback").json["champion"] == first_summary["model"]
    assert predict_bytes() == champion_predictions
    assert not run_retrain("--set=retrain.margin=-1").json["promoted"]
    history = phmr("models", "list").json["history"]
    assert [decision["action"] for decision in history] == ["promote", "reject", "promote", "rollback"]
    assert phmr("models", "promote", worse_summary["model"][:6]).json["champion"] == worse_summary["model"]


@pytest.mark.usefixtures("any_model_is_eligible")
def test_the_comparison_excludes_dev_questions_that_the_champion_trained_on(phmr, text_show):
    phmr("retrain", text_show, BEHAVIOR_ONLY)
    clips_path = text_show / "clips.csv"
    original_csv = clips_path.read_text()
    clips_path.write_text(original_csv.replace("ep00,train", "ep00,dev"))
    decision = phmr("retrain", text_show, BEHAVIOR_ONLY, "--set=retrain.margin=1").json["decision"]
    assert "on 24 dev questions" in decision["reason"]
    clips_path.write_text(original_csv.replace(",dev", ",train").replace("ep00,train", "ep00,dev"))
    assert "can't be compared" in phmr("retrain", text_show, BEHAVIOR_ONLY).json["decision"]["reason"]


def test_a_failed_clip_or_invalid_data_blocks_promotion(phmr, trained, show):
    (show / "videos/ep01.mp4").write_text("no video")
    assert phmr("retrain", show, status=1).json["stages"]["features"]["failed"] == 1
    (show / "characters.csv").write_text("name,mbti\nAnn,what\n")
    assert "characters.csv:2" in phmr("retrain", show, status=2).err
    assert phmr("models", "list").json["champion"] is None


def test_a_video_open_for_writing_is_deferred_to_the_next_run(phmr, trained, show, tmp_path):
    video_bytes = make_video(tmp_path / "new.mp4", 9).read_bytes()
    with (show / "videos/ep08.mp4").open("wb", buffering=0) as file:
        file.write(video_bytes[:1000])
        summary = phmr("retrain", show).json
        file.write(video_bytes[1000:])
    assert summary["stages"]["features"] == {"computed": 0, "cached": 8, "failed": 0}
    assert any("ep08.mp4 is still being copied" in note for note in summary["notes"])
    assert phmr("retrain", show).json["stages"]["features"]["computed"] == 1


@pytest.mark.usefixtures("any_model_is_eligible")
def test_a_transient_error_is_retried(phmr, trained, show, tmp_path, monkeypatch):
    make_video(show / "videos/ep01.mp4", 9)
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    marker = bin_directory / "attempted"
    # This ffmpeg wrapper kills itself on its first invocation.
    wrapper = bin_directory / "ffmpeg"
    wrapper.write_text(f'#!/bin/sh\nmkdir {marker} && kill -9 $$\nexec {shutil.which("ffmpeg")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    assert phmr("retrain", show, "--set=train.epochs=1").json["promoted"]
    assert marker.exists()


@pytest.mark.usefixtures("any_model_is_eligible")
def test_each_dataset_has_a_separate_champion(phmr, text_show, tmp_path):
    other_show = tmp_path / "other"
    output_path = tmp_path / "out.jsonl"
    make_show(other_show, episodes=8, video=False, seed=1)
    shutil.copy(text_show / "clips.csv", other_show)
    first_model = phmr("retrain", text_show, BEHAVIOR_ONLY).json["model"]
    other_summary = phmr("retrain", other_show, BEHAVIOR_ONLY).json
    assert (other_summary["promoted"], other_summary["decision"]["reason"]) == (True, "the first model")
    assert phmr("models", "list").json["champions"] == [other_summary["model"], first_model]
    prediction = phmr("predict", text_show, "--out", output_path).json
    assert (prediction["model"], prediction["notes"]) == (first_model, [])
    assert "no earlier champion" in phmr("models", "rollback", other_show, status=2).err

    (other_show / "characters.csv").write_text("name,mbti\nQuillon,INTJ\n")
    prediction = phmr("predict", other_show, "--out", output_path, "--overwrite", "--model", first_model).json
    assert "knows none of this cast" in prediction["notes"][0]


@pytest.mark.usefixtures("any_model_is_eligible")
def test_one_dev_question_cannot_replace_a_champion(phmr, text_show):
    rows = read_rows(text_show / "questions.jsonl")
    dev_rows = [row for row in rows if row["clip"] in ("ep04", "ep05")]
    write_rows(text_show / "questions.jsonl", [row for row in rows if row not in dev_rows[1:]])
    champion = phmr("retrain", text_show).json["model"]
    for seed in (1, 2, 3):
        assert phmr("retrain", text_show, f"--set=train.seed={seed}").json["champion"] == champion


def test_the_flow_run_message_reports_model_accuracy_and_decision(phmr, text_show, api):
    summary = phmr("retrain", text_show, BEHAVIOR_ONLY, "--set=train.seed=11").json
    messages = [run["state"]["message"] or "" for run in api.post("/flow_runs/filter", json={}).json()]
    expected = [summary["model"], f"dev accuracy {summary['accuracy']['dev']:.1%}", summary["decision"]["reason"]]
    assert any(all(substring in message for substring in expected) for message in messages)
