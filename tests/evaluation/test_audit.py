import random
import shutil
from pathlib import Path

import pytest

from phmr.corpus.settings import SplitSettings
from phmr.stages.check import check
from phmr.stages.demo import make_show

from fixtures import read_rows, write_rows


def list_finding_kinds(directory):
    return {problem.kind for problem in check(directory, SplitSettings()).problems}


def update_rows(directory, table, get_updates):
    path = directory / f"{table}.jsonl"
    write_rows(path, [row | get_updates(row) for row in read_rows(path)])


def edit_gold_answers(directory, edit_text):
    def edit_options(row):
        options = list(row["options"])
        options[row["answer"]] = edit_text(options[row["answer"]])
        return {"options": options}

    update_rows(directory, "questions", edit_options)


def move_gold_answer_first(row):
    gold_answer = row["options"][row["answer"]]
    return {"options": sorted(row["options"], key=lambda option: option != gold_answer), "answer": 0}


def convert_to_milliseconds(row):
    return {"start": row["start"] * 1000, "end": row["end"] * 1000}


def add_answer_to_context(directory):
    question = read_rows(directory / "questions.jsonl")[0]
    line = {"clip": question["clip"], "start": 0, "end": 0.1, "text": question["options"][question["answer"]]}
    write_rows(directory / "behaviors.jsonl", [*read_rows(directory / "behaviors.jsonl"), line])


def add_absent_character(directory):
    path = directory / "characters.csv"
    path.write_text(path.read_text() + "Zed,INTJ,\n")


def assign_all_clips_to_dev(directory):
    (directory / "clips.csv").write_text("clip,split\n" + "".join(f"ep0{index},dev\n" for index in range(8)))


def copy_questions_across_splits(directory):
    for table in ("questions", "dialogue"):
        rows = read_rows(directory / f"{table}.jsonl")
        copies = [
            row | {"clip": "ep07", "id": f"copy {index}"} for index, row in enumerate(rows) if row["clip"] == "ep00"
        ]
        write_rows(directory / f"{table}.jsonl", [row for row in rows if row["clip"] != "ep07"] + copies)


def copy_trimmed_clip(directory, table):
    """Replace the rows of ep00 in `table` with those of ep07, without its first second."""
    rows = [row for row in read_rows(directory / f"{table}.jsonl") if row["clip"] != "ep00"]
    source_rows = [row for row in rows if row["clip"] == "ep07" and row["start"] >= 1]
    for index, row in enumerate(source_rows):
        rows.append(row | {"clip": "ep00", "start": row["start"] - 1, "end": row["end"] - 1, "id": f"copy {index}"})
    write_rows(directory / f"{table}.jsonl", rows)


# For each kind of finding, a function that injects it into a dataset directory.
FAULT_INJECTORS = {
    "clip-in-two-splits": lambda path: copy_trimmed_clip(path, "dialogue"),
    "absent-character": add_absent_character,
    "longest-option": lambda path: edit_gold_answers(path, lambda text: f"{text} Indeed so."),
    "shortest-option": lambda path: edit_gold_answers(path, lambda text: text[:12]),
    "options-only": lambda path: edit_gold_answers(path, lambda text: text.replace(" in ", " at ")),
    "answer-position": lambda path: update_rows(path, "questions", move_gold_answer_first),
    "answer-in-context": add_answer_to_context,
    "question-in-two-splits": copy_questions_across_splits,
    "video-in-two-splits": lambda path: shutil.copy(path / "videos/ep00.mp4", path / "videos/ep07.mp4"),
    "past-the-end": lambda path: update_rows(path, "behaviors", lambda row: {"end": row["end"] + 5}),
    "time-unit": lambda path: update_rows(path, "questions", convert_to_milliseconds),
    "untyped-speaker": lambda path: update_rows(
        path, "dialogue", lambda row: {"speaker": "Guest"} if row["start"] < 2 else {}
    ),
    "no-speakers": lambda path: update_rows(path, "dialogue", lambda row: {"speaker": None}),
    "unmatched-file": lambda path: (path / "videos/ep00.mp4").rename(path / "videos/episode0.mp4"),
    "bad-video": lambda path: (path / "videos/ep00.mp4").write_text("no video"),
    "empty-split": assign_all_clips_to_dev,
}


@pytest.mark.parametrize("kind", FAULT_INJECTORS)
def test_each_injected_fault_is_reported(show, kind):
    FAULT_INJECTORS[kind](show)
    assert kind in list_finding_kinds(show)


def test_a_copied_clip_is_found_by_its_questions_too(text_show):
    copy_trimmed_clip(text_show, "questions")
    assert "clip-in-two-splits" in list_finding_kinds(text_show)


def test_an_answer_in_the_context_is_found_in_a_script_without_spaces(text_show):
    update_rows(
        text_show, "questions", lambda row: {"options": ["打开窗户", "拿起杯子", "坐到地上", "关掉电视"], "answer": 0}
    )
    update_rows(text_show, "behaviors", lambda row: {"text": "然后他打开窗户看了看"})
    assert "answer-in-context" in list_finding_kinds(text_show)


@pytest.mark.parametrize("generated", [False, True])
def test_pronouns_that_reveal_the_gold_answer_are_reported(tmp_path, generated):
    generator = random.Random(0)
    rows = []
    for clip_index in range(200):
        people = [generator.choice(["Ann", "Eve", "Bo", "Al"]) for _ in range(4)]
        actions = [f"lifts {'her' if len(person) == 3 else 'his'} {generator.randrange(10**6)}" for person in people]
        for answer, person in enumerate(people):
            fields = {"options": [f"{person} {action}" for action in actions], "answer": answer, "generated": generated}
            rows.append({"id": len(rows), "clip": f"ep{clip_index}", "start": 0, "end": 1, **fields})
    write_rows(tmp_path / "questions.jsonl", rows)
    assert list_finding_kinds(tmp_path) == {"options-only"}


def test_clean_datasets_have_no_findings(small_show, tmp_path):
    make_show(tmp_path / "larger")
    assert list_finding_kinds(small_show) == list_finding_kinds(tmp_path / "larger") == set()


def test_findings_precede_verdicts_in_the_report_and_a_cross_split_video_fails_the_run(phmr, show):
    FAULT_INJECTORS["longest-option"](show)
    summary = phmr("run", show, "--set", "modalities=behavior").json
    page = Path(summary["report"]).read_text(encoding="utf-8")
    assert page.index("the longest-option rule gets 100%") < page.index("Verdicts")
    FAULT_INJECTORS["video-in-two-splits"](show)
    assert "ep00 (train) and ep07 (test) are the same video" in phmr("run", show, status=2).err
    assert phmr("features", "list").json == {"features": []}
