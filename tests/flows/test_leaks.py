"""All commands report the same data leaks, which block promotion and invalidate verdicts."""

import shutil

import pytest

from phmr.corpus.records import Character, Clip, Dataset
from phmr.corpus.settings import DatasetSettings
from phmr.evaluation.leaks import find_leaks

from fixtures import BEHAVIOR_ONLY, read_rows, run_ffmpeg, write_rows


def add_answer_leaks(dataset_directory, question_ids):
    """Add a line of dialogue that repeats the gold answer of each question in `question_ids`."""
    dialogue = read_rows(dataset_directory / "dialogue.jsonl")
    for row in read_rows(dataset_directory / "questions.jsonl"):
        if row["id"] in question_ids:
            dialogue.append({"clip": row["clip"], "start": 9, "end": 9.1, "text": row["options"][row["answer"]]})
    write_rows(dataset_directory / "dialogue.jsonl", dialogue)


def test_every_command_finds_a_re_encoded_video_and_decodes_it_once(phmr, trained, show, monkeypatch):
    run_ffmpeg("-i", show / "videos/ep00.mp4", "-vf", "scale=320:240", "-q:v", 6, show / "videos/ep07.mp4")
    check_summary = phmr("check", show).json
    assert [problem["kind"] for problem in check_summary["problems"]] == ["clip-in-two-splits"]
    assert "12 test questions" in check_summary["notes"][0]

    monkeypatch.setattr("phmr.features.video.thumbnails.decode_thumbnails", pytest.fail)
    study_options = ["--tables", "3", "--set=study.seeds=1"]
    for command, *options in (["run"], ["retrain", BEHAVIOR_ONLY], ["study", *study_options]):
        summary = phmr(command, show, *options).json
        assert (summary["findings"], summary["test_questions"]) == (check_summary["problems"], 12)
    shutil.rmtree(show / "videos")
    assert phmr("run", show, "--cached-only").json["findings"] == check_summary["problems"]


def test_a_leak_in_dev_blocks_promotion(phmr, text_show):
    add_answer_leaks(text_show, {"ep04-0"})
    summary = phmr("retrain", text_show, BEHAVIOR_ONLY).json
    assert (summary["promoted"], summary["champion"]) == (False, None)
    assert "answer-in-context" in summary["decision"]["reason"]


def test_a_fully_leaked_test_split_marks_verdicts_as_leaked(phmr, text_show):
    add_answer_leaks(text_show, {f"ep0{episode}-{index}" for episode in (6, 7) for index in range(12)})
    verdicts = phmr("run", text_show).json["verdicts"]
    assert {verdict["verdict"] for verdict in verdicts if "Predicting" not in verdict["claim"]} == {"leaked"}


def test_a_cast_shared_across_splits_is_a_finding_but_one_shared_name_is_not():
    casts = {"Vesper": "Ana Bo Cy", "Return at Dawn": "Ana Bo Di", "Harbor": "Cy Ed Flo", "Harbor 2": "Ed Gus Hal"}
    splits = dict(zip(casts, ("train", "test", "dev", "test")))
    characters = [Character(name, "INTJ", show=show) for show, names in casts.items() for name in names.split()]
    clips = {show: Clip(show, show, splits[show], show=show) for show in casts}
    (leak,) = find_leaks(Dataset(DatasetSettings(), [], characters, clips), {}, {})
    assert leak.finding.kind == "cast-in-two-splits"
    assert leak.finding.cause.endswith(": Harbor = Harbor 2, Return at Dawn = Vesper")
