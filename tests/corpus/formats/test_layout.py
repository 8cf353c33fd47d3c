import pytest

from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.records import Line

SRT_TEMPLATE = "1\n00:00:01,000 --> 00:00:02,000\n{}\n"


def write_and_parse_dataset(directory, files):
    questions_csv = "id,clip,start,end,option_a,option_b,answer\nq1,ep1,1,2,sits,stands,0\n"
    for name, content in {"questions.csv": questions_csv, **files}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content.encode())
    return parse_dataset(directory)


@pytest.mark.parametrize(
    ("name", "content", "expected_fix"),
    [
        ("behaviors.json", "[]", "behaviors.jsonl"),
        ("Behaviour.xlsx", "", "behaviors.xlsx"),
        ("dialogue.csv.txt", "", "dialogue.csv"),
        ("characters (1).csv", "", "characters.csv"),
        ("cast.xls", "", "characters.csv"),
        ("dataset.toml.txt", "", "dataset.toml"),
        ("video/ep1.mp4", "", "rename it to videos"),
        ("ep1.srt", "", "subtitles/"),
        ("subtitles/ep1.sbv", "", ".srt"),
        ("clips.csv", "clip,Episode\nep1,one\n", "rename it to 'group'"),
        ("clips.jsonl", '{"clip": "ep1", "spilt": "dev"}', "rename it to 'split'"),
        ("dialogue.csv", "clip,start,end,character,text\nep1,1,2,Ann,Hi\n", "rename it to 'speaker'"),
        ("behaviors.csv", "clip;start;Stop;text\nep1;1;2;Hi\n", "is 'Stop' the end?"),
    ],
)
def test_misnamed_file_or_column_is_reported_with_a_fix(tmp_path, name, content, expected_fix):
    (problem,) = write_and_parse_dataset(tmp_path, {name: content}).problems
    assert name.partition("/")[0] in problem.file
    assert expected_fix in problem.cause


def test_unrelated_files_and_columns_are_ignored(tmp_path):
    files = dict.fromkeys(["README.md", "notes.md", "questions.csv.bak", "durations.csv", "recipe.toml"], "")
    assert (
        write_and_parse_dataset(tmp_path, files | {"clips.csv": "clip,group,episode,comment\nep1,a,b,c\n"}).problems
        == []
    )


def test_non_video_files_in_the_videos_directory_are_ignored(tmp_path):
    neighbor_files = {f"videos/ep1{suffix}": "\0" for suffix in (".mp4", ".webp", ".wav", ".en.ttml", ".unheard-of")}
    parsed = write_and_parse_dataset(
        tmp_path, neighbor_files | {"videos/ep1.eaf": "<xml/>", "videos/study.boris": "{}", "videos/ep2.odd": "\0"}
    )
    assert {clip: path.name for clip, path in parsed.media.items()} == {"ep1": "ep1.mp4", "ep2": "ep2.odd"}
    assert [problem.kind for problem in parsed.problems] == ["unmatched-file"]


def test_full_subtitles_are_preferred_to_forced_subtitles(tmp_path):
    forced_only = write_and_parse_dataset(tmp_path, {"subtitles/ep1.en.forced.srt": SRT_TEMPLATE.format("EXIT")})
    assert [problem.kind for problem in forced_only.problems] == ["forced-subtitles"]
    forced_and_full = write_and_parse_dataset(tmp_path, {"subtitles/ep1.en.srt": SRT_TEMPLATE.format("Hello")})
    assert forced_and_full.problems == []
    assert forced_and_full.dataset.clips["ep1"].dialogue == [Line(1, 2, "Hello")]


def test_hidden_from_survives_a_write_and_read_round_trip(tmp_path):
    dataset = write_and_parse_dataset(
        tmp_path, {"behaviors.csv": "clip,start,end,text,hidden_from\nep1,3,4,sits,q1; q2\n"}
    ).dataset
    (tmp_path / "copy").mkdir()
    write_tables(dataset, tmp_path / "copy")
    assert parse_dataset(tmp_path / "copy").dataset.clips["ep1"].behaviors[0].hidden_from == ("q1", "q2")
