import json

import pytest

import phmr as library

from fixtures import read_rows, write_rows

YOUTUBE_CLIP = "abc_subs_002_00:03:00_00:04:00_ep"
TV_CUES = [(0, 2, " Ross : Hello there."), (2, 6, " Rachel : One two three four"), (6, 8, "Ross leaves now.")]
ROLLING_CUES = [(0, 2, "look at this"), (2, 2.01, "look at this"), (2.01, 4, "look at this huge bowl"), (4, 5, "wow")]


def make_question(example_id, clip, split, events=("Ross leaves.", "Ross hugs Rachel.")):
    return {"example_id": example_id, "vid_name": clip, "ts": [1, 4], "events": events, "answer": 0, "split": split}


@pytest.fixture
def vlep_files(tmp_path):
    train_clips = [f"friends_s01e01_seg02_clip_{index:02}_ep" for index in range(40)]
    train = [make_question(index, clip, "train") for index, clip in enumerate(train_clips)]
    dev = [
        make_question(100, "friends_s01e01_seg02_clip_99_ep", "dev"),
        make_question(101, "friends_s01e01_seg02_clip_99_ep", "dev", ("Rachel sits.", "Ross leaves.")),
        make_question(102, YOUTUBE_CLIP, "dev"),
    ]
    subtitles = []
    for clip in dict.fromkeys(question["vid_name"] for question in train + dev):
        cues = ROLLING_CUES if clip == YOUTUBE_CLIP else TV_CUES
        subtitles.append({"vid_name": clip, "sub": [dict(zip(("start", "end", "text"), cue)) for cue in cues]})
    (tmp_path / "cast.csv").write_text("show,name,mbti\nfriends,Ross,ISTJ\nfriends,Rachel,ESFP\n")
    question_paths = [write_rows(tmp_path / "train.jsonl", train), write_rows(tmp_path / "dev.jsonl", dev)]
    subtitle_path = write_rows(tmp_path / "subtitles.jsonl", subtitles)
    return ["--questions", *question_paths, "--subtitles", subtitle_path, "--out", tmp_path / "vlep"]


def test_only_the_words_before_the_premise_ends_are_visible(phmr, vlep_files, tmp_path):
    phmr("import", "vlep", *vlep_files, "--characters", tmp_path / "cast.csv")
    dataset = library.load_dataset(tmp_path / "vlep")
    questions = {question.id: question for question in dataset.labelled("test")}
    assert [question.person for question in questions.values()] == ["Ross", None, None]
    assert dataset.labelled("dev")
    assert len(dataset.labelled("train")) + len(dataset.labelled("dev")) == 40
    assert all(clip.group == clip.name and not clip.behaviors for clip in dataset.clips.values())

    def get_visible_lines(question_id):
        return [(line.speaker, line.text) for line in library.visible_context(dataset, questions[question_id]).dialogue]

    assert get_visible_lines("100") == [("Ross", "Hello there."), ("Rachel", "One two")]
    assert get_visible_lines("102") == [(None, "look at this"), (None, "huge bowl")]


def test_predictions_are_written_in_the_submission_format(phmr, vlep_files, tmp_path, figure_stub):
    phmr("import", "vlep", *vlep_files)
    phmr("run", tmp_path / "vlep")
    for name in ("phmr", "vlep"):
        phmr("predict", tmp_path / "vlep", "--split=test", f"--format={name}", "--out", tmp_path / f"{name}.json")
    expected = [{"example_id": int(row["id"]), "pred_ans": row["answer"]} for row in read_rows(tmp_path / "phmr.json")]
    assert read_rows(tmp_path / "vlep.json") == expected
    assert len(expected) == 3


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"example_id": 0}, "the example_id 0 is repeated"),
        ({"ts": [4]}, "ts must be a start and an end"),
        ({"events": ["Ross leaves."]}, "2 to 26 options"),
        ({"vid_name": "friends_s01e01_seg02_clip_00_ep"}, "in VLEP's train split and in another"),
        ({"vid_name": "unknown_ep"}, "lacks 1 of the questions' clips, such as unknown_ep"),
    ],
)
def test_an_invalid_question_is_rejected(phmr, vlep_files, tmp_path, changes, expected_message):
    (tmp_path / "dev.jsonl").write_text(json.dumps(make_question(100, YOUTUBE_CLIP, "dev") | changes))
    assert expected_message in phmr("import", "vlep", *vlep_files, status=2).err
    assert not (tmp_path / "vlep").exists()
