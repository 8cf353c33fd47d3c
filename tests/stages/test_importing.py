import itertools
import json
import random
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest

from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.hiding import NO_WINDOWS, scene_of
from phmr.features.exchange.importing import read_durations

from fixtures import make_video, read_rows, run_ffmpeg, write_rows

DOCS = Path(__file__).parents[2] / "docs"
ANSWERS = {f"a{index}": word for index, word in enumerate(["Sad.", "Angry.", "Very proud.", "Bored.", "Calm."])}
QUESTION = {"q": "How did Ann feel when Bo left?", "answer_idx": 2, "ts": "2.5-4", **ANSWERS}


@pytest.fixture
def tvqa_command(tmp_path):
    """Write small TVQA files, and return the command that imports them."""
    clips = [f"friends_s01e{episode:02}_seg01_clip_00" for episode in range(1, 16)]
    rows = [QUESTION | {"qid": index, "vid_name": clip} for index, clip in enumerate(clips)]
    rows += [rows[0] | {"qid": 50, "ts": "NaN-NaN"}, rows[0] | {"qid": 51, "q": "What is on the table?"}]
    rows += [rows[0] | {"qid": 52, "vid_name": "s01e01_seg01_clip_00"}]
    cues = [{"start": 0, "end": 1, "text": " Ann : Hello ."}, {"start": 5, "end": 6, "text": " No speaker ."}]
    subtitles = [{"vid_name": clip, "sub": cues} for clip in [*clips, "friends_s01e01_seg02_clip_01"]]
    (tmp_path / "cast.csv").write_text("name,mbti\nAnn,INTJ\nBo,ESFP\n")
    command = ["import", "tvqa", "--show", "friends", "--characters", tmp_path / "cast.csv"]
    command += ["--qa", write_rows(tmp_path / "qa.jsonl", rows)]
    command += ["--subtitles", write_rows(tmp_path / "s.jsonl", subtitles)]
    return command


def test_tvqa_import_builds_four_option_questions(phmr, tvqa_command, tmp_path):
    summary = phmr(*tvqa_command, "--out", tmp_path / "out").json
    assert summary["dropped"] == {"no valid span": 1, "names no listed character": 1, "another show": 1}
    assert summary["counts"] == {"clips": 16, "questions": 15, "utterances": 32, "behaviors": 15}
    dataset = parse_dataset(tmp_path / "out").dataset
    gold_answers = {question.options[question.answer] for question in dataset.questions}
    assert gold_answers == {"Ann did feel Very proud when Bo left ."}
    assert {len(question.options) for question in dataset.questions} == {4}
    assert len({question.answer for question in dataset.questions}) > 2
    clip_without_question = dataset.clips["friends_s01e01_seg02_clip_01"]
    assert clip_without_question.group == "friends_s01e01"
    assert [line.speaker for line in clip_without_question.dialogue] == ["Ann", None]
    assert "already exists" in phmr(*tvqa_command, "--out", tmp_path / "out", status=2).err


def test_tvqa_plus_format_yields_same_questions(phmr, tvqa_command, tmp_path):
    phmr(*tvqa_command, "--out", tmp_path / "lines")
    rows = [row | {"ts": [2.5, 4], "answer_idx": "2"} for row in read_rows(tmp_path / "qa.jsonl")[:15]]
    (tmp_path / "qa.jsonl").write_text(json.dumps(rows))
    phmr(*tvqa_command, "--out", tmp_path / "array")
    assert read_rows(tmp_path / "array/questions.jsonl") == read_rows(tmp_path / "lines/questions.jsonl")


def test_run_trains_on_precomputed_tvqa_features(phmr, tvqa_command, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        for row in read_rows(tmp_path / "s.jsonl"):
            file[row["vid_name"]] = np.random.default_rng(len(file)).random((20, 2048))
    phmr(*tvqa_command, "--features", tmp_path / "f.h5", "--recipe", "tvqa", "--out", tmp_path / "out")
    assert phmr("run", tmp_path / "out").get_computed_counts()["features"] == 16
    assert phmr("run", tmp_path / "out").get_computed_counts() == {}


def test_double_episode_is_a_single_group(phmr, tvqa_command, tmp_path):
    clips = [f"friends_s09e23-24_seg0{segment}_clip_01" for segment in (1, 2)]
    write_rows(tmp_path / "qa.jsonl", [QUESTION | {"qid": index, "vid_name": clip} for index, clip in enumerate(clips)])
    assert phmr(*tvqa_command, "--out", tmp_path / "out").json["counts"]["questions"] == 2
    assert {parse_dataset(tmp_path / "out").dataset.clips[clip].group for clip in clips} == {"friends_s09e23-24"}


def test_resampled_features_require_durations_at_import(phmr, tvqa_command, tmp_path):
    clip = "friends_s01e02_seg01_clip_00"
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset(clip, (300, 2048), "f2")
    command = [*tvqa_command, "--features", tmp_path / "f.h5", "--recipe", "tvqa", "--out", tmp_path / "out"]
    assert "give --durations" in phmr(*command, status=2).err
    (tmp_path / "tvr.json").write_text(json.dumps({"train": {clip: [121.5, 0]}, "val": {'a "b", c': [60, 1]}}))
    phmr(*command, "--durations", tmp_path / "tvr.json")
    assert read_durations(tmp_path / "out/durations.csv") == {clip: 121.5, 'a "b", c': 60}


def test_hero_features_require_step_at_import(phmr, tvqa_command, tmp_path):
    for directory, width in {"resnet_features": 2048, "slowfast_features": 2304}.items():
        (tmp_path / "hero" / directory).mkdir(parents=True)
        np.savez(tmp_path / "hero" / directory / "friends_s01e02_seg01_clip_00.npz", features=np.ones((4, width)))
    command = [*tvqa_command, "--features", tmp_path / "hero", "--out", tmp_path / "out", "--recipe"]
    assert "hero@2" in phmr(*command, "hero", status=2).err
    phmr(*command, "hero@2")
    assert parse_dataset(tmp_path / "out").dataset.settings.feature_recipe == "hero@2"


@pytest.fixture
def tutorial_commands(tmp_path, monkeypatch):
    """Write the input files of docs/build-dataset.md, and return its import, check and run commands."""
    monkeypatch.chdir(tmp_path)
    verbs = "opens drops paints hides kicks sells mends licks wraps lifts burns finds".split()
    nouns = ["door", "cup", "map", "kite", "boot", "lamp", "fork", "coat", "drum", "sock", "harp", "vase"]
    rng = random.Random(0)
    workbook = openpyxl.Workbook()
    workbook.active.append(["My notes"])
    workbook.active.append(["Episode", "Start", "End", "What happens"])
    for number in range(1, 6):
        make_video(tmp_path / f"episodes/ep{number}.mp4", 204 + number, "32x32", 1)
        speakers = itertools.cycle(["ANN", "BO"])
        cues = [
            f"{index}\n00:00:{2 * index:02},000 --> 00:00:{2 * index + 1:02},000\n{next(speakers)}: Line {index}\n"
            for index in range(12)
        ]
        (tmp_path / f"episodes/ep{number}.en.srt").write_text("\n".join(cues))
        for index, (verb, noun) in enumerate(zip(rng.sample(verbs, 12), rng.sample(nouns, 12))):
            note = f"{rng.choice(['Ann', 'Bo'])} {verb} a {noun}"
            start = 66 * (index // 3) + 2 * (index % 3)
            workbook.active.append([f"ep{number}", f"{start // 60}:{start % 60:02}", start + 1.5, note])
    workbook.save("notes.xlsx")
    Path("cast.csv").write_text("name;mbti\nAnn;intj-a\nBo;ESFP\n")
    quickstart, notes_import = re.findall(r"```sh\n(.*?)```", (DOCS / "build-dataset.md").read_text(), re.S)
    return [shlex.split(line)[1:] for line in (notes_import.replace("\\\n", ""), *quickstart.splitlines()[1:])]


def test_tutorial_commands_produce_report(phmr, tutorial_commands):
    import_summary, check_summary, run_summary = (phmr(*command).json for command in tutorial_commands)
    assert import_summary["counts"]["utterances"] == check_summary["counts"]["utterances"] == 60
    assert run_summary["stages"]["features"]["computed"] == 5
    assert "were generated from notes" in Path(run_summary["report"]).read_text(encoding="utf-8")
    dataset = parse_dataset(Path("show")).dataset
    assert len(dataset.questions) >= 24
    for question in dataset.questions:
        scene = scene_of(question, dataset.clips[question.clip], NO_WINDOWS, dataset.settings)
        assert question.generated
        assert {option.split()[0] for option in question.options} == {question.person}
        assert len(scene.behaviors) >= 2
        assert not {line.text for line in scene.behaviors} & set(question.options)


def test_embedded_subtitles_are_read_and_shifted(phmr, tutorial_commands):
    run_ffmpeg("-i", "episodes/ep1.mp4", "-i", "episodes/ep1.en.srt", "-c", "copy", "episodes/ep1.mkv")
    for name in ("ep1.mp4", "ep1.en.srt"):
        Path("episodes", name).unlink()
    phmr(*tutorial_commands[0], "--subtitle-shift", "-0.5")
    clips = parse_dataset(Path("show")).dataset.clips
    assert clips["ep1"].dialogue == clips["ep2"].dialogue
    assert clips["ep1"].dialogue[1].start == 1.5


def test_run_accepts_subtitles_without_speakers(phmr, tutorial_commands):
    for path in Path("episodes").glob("*.srt"):
        path.write_text(re.sub("(ANN|BO): ", "", path.read_text()))
    assert "name no speakers" in phmr(*tutorial_commands[0]).json["notes"][0]
    run_summary = phmr(*tutorial_commands[2], "--set", "modalities=dialogue,behavior").json
    assert run_summary["personality"] is None
    assert any("Types aren't predicted" in note for note in run_summary["notes"])


def test_folds_are_rejected_when_distractors_cross_episodes(phmr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["".join(letters) for letters in itertools.product("bdgkm", "aiou", "lnr")]
    rows = [f"ep{number},1,2,Ann {word}s a {word}ip\n" for number, word in enumerate(words)]
    Path("notes.csv").write_text("clip,start,end,text\n" + "".join(rows))
    Path("cast.csv").write_text("name,mbti\nAnn,INTJ\n")
    phmr("import", "show", "--notes", "notes.csv", "--characters", "cast.csv", "--out", "show")
    assert "folds would leak" in phmr("study", "show", "--folds", "3", status=2).err
