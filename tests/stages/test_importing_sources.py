"""How `import show` selects subtitle files, subtitle tracks and note columns."""

import shutil
from pathlib import Path

import pytest

from phmr.cli.main import main
from phmr.corpus.formats.dataset_reader import parse_dataset

from fixtures import make_video, run_ffmpeg

ACTIONS = ["opens a door", "pours some tea", "feeds the cat", "reads his post"]
NOTES = [(f"ep{episode}", 100 * index, action) for episode in (1, 2, 3) for index, action in enumerate(ACTIONS)]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("video") / "ep.mp4", 2, "32x32", 1)


@pytest.fixture
def run_import(tmp_path, monkeypatch, capsys, video):
    """Write three episodes. Return a function that imports them, and returns the first clip and the output."""
    monkeypatch.chdir(tmp_path)
    Path("episodes").mkdir()
    for episode in (1, 2, 3):
        shutil.copy(video, f"episodes/ep{episode}.mp4")
    Path("cast.csv").write_text("name,mbti\nAl,INTJ\n")
    rows = [f"{clip},{time},{time + 1},Al {action}\n" for clip, time, action in NOTES]
    Path("notes.csv").write_text("clip,start,end,text\n" + "".join(rows))

    def run_command(*options, status=0, videos=("--videos", "episodes")):
        files = ["--notes", "notes.csv", "--characters", "cast.csv", "--out", "show", *videos]
        assert main(["import", "show", *files, *options]) == status
        first_clip = parse_dataset(Path("show")).dataset.clips["ep1"] if status == 0 else None
        output = "".join(capsys.readouterr())
        return first_clip, " ".join(output.split())

    return run_command


def add_subtitles(files, tracks):
    """Add subtitles to ep1 whose only cue is their name. Each of `tracks` is a language and an optional title."""
    for name in [*(f"episodes/ep1{tags}.srt" for tags in files), *(f"{track}.srt" for track in tracks)]:
        Path(name).write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{Path(name).stem}\n")
    if tracks:
        inputs = []
        tags = []
        for index, track in enumerate(tracks):
            language, _, title = track.partition(" ")
            inputs += ["-i", f"{track}.srt"]
            tags += ["-map", index + 1, f"-metadata:s:s:{index}", f"language={language}"]
            tags += [f"-metadata:s:s:{index}", f"title={title}"]
        run_ffmpeg("-i", "episodes/ep1.mp4", *inputs, "-map", 0, *tags, "-c", "copy", "episodes/ep1.mkv")
        Path("episodes/ep1.mp4").unlink()


@pytest.mark.parametrize(
    ("files", "tracks", "language", "expected_text"),
    [
        ([], ["eng", "fre"], "fr", "fre"),
        ([], ["eng", "deu"], "German", "deu"),
        ([".en"], ["dut"], "nl", "dut"),
        ([".eng", ".Spanish"], [], "es", "ep1.Spanish"),
        ([".pt-PT", ".pt-BR"], [], "pt-br", "ep1.pt-BR"),
        ([], ["eng Signs & Songs", "eng Commentary", "eng"], None, "eng"),
        ([".en.forced", ".en", ".en.sdh"], [], None, "ep1.en"),
        ([".en.forced"], ["eng"], "en", "eng"),
    ],
)
def test_full_subtitles_in_requested_language_are_selected(run_import, files, tracks, language, expected_text):
    add_subtitles(files, tracks)
    clip, _ = run_import(*(["--language", language] if language else []))
    assert [line.text for line in clip.dialogue] == [expected_text]


@pytest.mark.parametrize(
    ("files", "tracks", "options", "status", "expected_message"),
    [
        ([], ["eng", "und"], ["--language", "de"], 2, "no subtitles in de, only in en"),
        ([".fr"], [], ["--language", "de"], 2, "no subtitles in de, only in fr"),
        ([".fr"], [], ["--language", "qwerty1"], 2, "not a language"),
        ([".fr", ".en"], [], [], 2, "choose one with --language"),
        ([""], [], ["--language", "de"], 0, "assumed to be in de"),
        ([], ["eng Forced"], [], 0, "is forced"),
    ],
)
def test_uncertain_subtitle_selection_is_reported(run_import, files, tracks, options, status, expected_message):
    add_subtitles(files, tracks)
    assert expected_message in run_import(*options, status=status)[1]


@pytest.mark.parametrize(
    "columns",
    [[], ["text=Subject+Behavior"], ["clip=Observation id", "text=Subject", "text=Behavior"], ["text=Who + what"]],
)
@pytest.mark.parametrize("videos", [("--videos", "episodes"), ()])
def test_boris_export_is_imported(run_import, columns, videos):
    rows = ["Observation id\tSubject\tBehavior\tStart (s)\tStop (s)\tMedia file name\tWho + what"]
    rows += [
        f"{clip}\tAl\t{action}\t{time}\t{time + 1}\tC:\\study\\{clip}.mp4\tAl {action}" for clip, time, action in NOTES
    ]
    Path("notes.csv").write_text("\n".join(rows))
    clip, _ = run_import(*(part for column in columns for part in ("--column", column)), videos=videos)
    assert [line.text for line in clip.behaviors] == [f"Al {action}" for action in ACTIONS]


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [(["ep1.5"], "no video is named"), (["a/ep1.mp4", "b/ep1.mp4"], "in two directories")],
)
def test_notes_for_unknown_or_ambiguous_episode_are_rejected(run_import, names, expected_message):
    with Path("notes.csv").open("a") as notes:
        notes.writelines(f"{name},1,2,Al naps\n" for name in names)
    assert expected_message in run_import(status=2)[1]


def test_unmentioned_non_ascii_name_gets_encoding_hint(run_import):
    Path("cast.csv").write_text("name,mbti\nAl,INTJ\nIrčne,ESFP\n", encoding="utf-8")
    assert "names Irčne. If a name looks garbled, save the files as UTF-8" in run_import()[1]
