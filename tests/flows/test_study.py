"""`phmr study`: its conditions, tables and verdicts."""

import csv
import html
from pathlib import Path

import pytest

from phmr.experiments.jobs import ReasonerJob
from phmr.stages.demo import make_show

from fixtures import BEHAVIOR_ONLY, make_set_options

# For tests that check which jobs run, and not what they learn.
MINIMAL_STUDY_OPTIONS = make_set_options("train.epochs=1", "study.seeds=1", "study.workers=1")


def read_table(result, name):
    """Read the report's CSV table `name`, keyed by its first column."""
    with (Path(result.json["report"]).parent / "tables" / f"{name}.csv").open() as file:
        return {row[0]: row[1:] for row in csv.reader(file)}


@pytest.mark.parametrize(("planted", "expected_verdict"), [(True, "helps"), (False, "can't tell")])
def test_a_personality_effect_is_detected_only_if_planted(phmr, tmp_path, planted, expected_verdict):
    make_show(tmp_path / "show", planted=planted, video=False)
    options = make_set_options("train.epochs=20", "study.seeds=2", "modalities=dialogue", "study.workers=2")
    summary = phmr("study", tmp_path / "show", "--tables", "5", *options).json
    verdicts = [(verdict["claim"], verdict["verdict"]) for verdict in summary["verdicts"]]
    assert verdicts == [("Personality, against none", expected_verdict)]
    if planted:
        with_personality, without_personality, *_ = summary["test_accuracy"].values()
        assert with_personality["mean"] >= 0.9
        assert without_personality["mean"] <= with_personality["mean"] - 0.15


def test_a_full_study_reuses_the_jobs_of_a_run_and_of_earlier_seeds(phmr, text_show):
    def run_study(seed_count):
        return phmr("study", text_show, *MINIMAL_STUDY_OPTIONS, f"--set=study.seeds={seed_count}")

    phmr("run", text_show, "--set=train.epochs=1")
    result = run_study(1)
    assert result.json["stages"]["train"] == {"computed": 20, "cached": 4, "failed": 0}
    assert "25 trainings, 20 to do" in result.err
    assert len(read_table(result, "table-4")) == 1 + 3 * 3
    assert read_table(result, "table-4")["PRM, D+B"][-1] == "54.37"
    assert "D, unseen characters" in read_table(result, "table-6")
    for name in ("table-1", "table-2", "table-3", "table-5", "table-7", "figure-6"):
        assert len(read_table(result, name)) > 2
    assert "The dataset has no video, so video is left out." in result.json["notes"]
    assert run_study(1).get_computed_counts() == {}
    assert run_study(2).json["stages"]["train"] == {"computed": 24, "cached": 24, "failed": 0}


def test_cross_validation_tests_every_question_once(phmr, tmp_path):
    make_show(tmp_path / "show", episodes=15, video=False)
    options = [*MINIMAL_STUDY_OPTIONS, BEHAVIOR_ONLY, "--set=study.models=prm"]
    result = phmr("study", tmp_path / "show", "--folds", "3", "--tables", "4", *options)
    assert len(read_table(result, "answers")) == 1 + 15 * 12


def test_a_failed_job_is_reported_and_the_other_jobs_complete(phmr, text_show, monkeypatch):
    train_reasoner = ReasonerJob.compute

    def train_or_fail(job, workspace, output_directory):
        if job.view.modalities == ("dialogue", "behavior") and job.view.personality == "none":
            raise RuntimeError("injected training failure")
        train_reasoner(job, workspace, output_directory)

    arguments = ["study", text_show, "--tables", "5", *MINIMAL_STUDY_OPTIONS]
    with monkeypatch.context() as patch:
        patch.setattr(ReasonerJob, "compute", train_or_fail)
        result = phmr(*arguments, status=1)
    assert result.json["stages"]["train"] == {"computed": 5, "cached": 0, "failed": 1}
    assert read_table(result, "table-5")["PRM, D+B, no personality"][0] == "failed"
    assert result.json["verdicts"][0]["verdict"] == "failed"
    assert phmr(*arguments).get_computed_counts() == {"train": 1, "report": 1}


def test_each_single_modality_is_compared_with_the_answer_only_baseline(phmr, tmp_path):
    make_show(tmp_path / "show", episodes=30, video=False)
    options = make_set_options("train.epochs=12", "study.seeds=1", "study.models=prm", "study.workers=1")
    summary = phmr("study", tmp_path / "show", "--tables", "4", *options).json
    verdicts = {verdict["claim"]: verdict for verdict in summary["verdicts"]}
    for modality in ("Dialogue", "Behavior"):
        verdict = verdicts[f"{modality} alone, against options only"]
        assert verdict["difference"] > 0.1
        assert (verdict["questions"], verdict["groups"]) == (summary["test_questions"], summary["test_groups"])


def test_models_at_chance_are_flagged_in_the_verdicts_and_the_report(phmr, text_show):
    options = make_set_options("train.epochs=1", "train.learning_rate=1e-9", "train.fusion_learning_rate=1e-9")
    summary = phmr("run", text_show, *options).json
    assert {verdict["verdict"] for verdict in summary["verdicts"]} == {"didn't learn"}
    assert "Some models didn't learn" in html.unescape(Path(summary["report"]).read_text(encoding="utf-8"))


def test_the_other_clip_control_is_skipped_if_a_split_has_one_clip(phmr, text_show):
    clips_path = text_show / "clips.csv"
    clips_path.write_text(clips_path.read_text().replace("ep06,test", "ep06,train"))
    summary = phmr("study", text_show, "--tables", "controls", *MINIMAL_STUDY_OPTIONS, BEHAVIOR_ONLY).json
    assert not any("another" in verdict["claim"] for verdict in summary["verdicts"])
    assert any("one clip only" in note for note in summary["notes"])


def test_the_person_study_ablates_type_identity_and_utterances_separately(phmr, text_show):
    result = phmr("study", text_show, "--tables", "person", *MINIMAL_STUDY_OPTIONS)
    claims = {verdict["claim"] for verdict in result.json["verdicts"]}
    assert {"True types, against shuffled ones", "Name tags, against none", "Predicted types, against none"} < claims
    assert "The person's own visible lines, added to the others'" in claims
    assert result.get_computed_counts()["train"] == 6


def test_parallel_and_serial_runs_give_identical_weights(phmr, text_show, tmp_path, monkeypatch):
    train_directory = tmp_path / "workspace/results/train"
    train_reasoner = ReasonerJob.compute
    in_process_trainings = []

    def record_training(*arguments):
        in_process_trainings.append(train_reasoner(*arguments))

    monkeypatch.setattr(ReasonerJob, "compute", record_training)
    summary = phmr("run", text_show, "--set=study.workers=2").json
    assert summary["stages"]["train"] == {"computed": 4, "cached": 0, "failed": 0}
    assert not in_process_trainings
    parallel_weights = {path: path.read_bytes() for path in train_directory.glob("*/weights.safetensors")}

    in_process_trainings.clear()
    phmr("run", text_show, "--set=study.workers=1", "--force=train")
    assert len(in_process_trainings) == 4
    assert {path: path.read_bytes() for path in parallel_weights} == parallel_weights
