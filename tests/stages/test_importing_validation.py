"""An importer writes only datasets that `run` can read."""

import os

import pytest

from phmr.core.errors import InputError
from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.stages import importing
from phmr.stages.importing import import_show
from phmr.stages.workspace import Workspace

SCRIPT = "Al: Hello there.\nBo: Good morning.\n" * 5
SUBTITLES = "1\n00:00:00,000 --> 00:00:01,000\nAL: Hello.\n\n2\n00:00:02,000 --> 00:00:03,000\nAL: Goodbye.\n"
SOURCES = {"scripts": (".txt", SCRIPT), "subtitle_folder": (".srt", SUBTITLES), "videos": (".mp4", "")}


def import_episodes(directory, option, names):
    suffix, text = SOURCES[option]
    (directory / "in").mkdir()
    for name in names:
        (directory / "in" / f"{name}{suffix}").write_text(text)
    import_show(None, None, directory / "show", **{option: directory / "in"})


@pytest.mark.parametrize("option", SOURCES)
@pytest.mark.parametrize("name", ["ep\\1", " .ep1", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_invalid_clip_name_is_reported_once(tmp_path, option, name):
    try:
        (tmp_path / name).touch()
    except OSError:
        pytest.skip("the file system rejects this name")
    with pytest.raises(InputError, match="rename the file") as raised:
        import_episodes(tmp_path, option, [name, "ep2"])
    assert len(raised.value.problems) == 1
    assert not (tmp_path / "show").exists()


@pytest.mark.parametrize("option", ["scripts", "subtitle_folder"])
def test_unusual_clip_names_round_trip(tmp_path, option):
    names = ["clip", "Total", "=1", 'a,"b"']
    import_episodes(tmp_path, option, names)
    assert {clip.group for clip in read_valid_dataset(tmp_path / "show").dataset.clips.values()} == set(names)


def test_unreadable_dataset_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "write_alignments", lambda _, directory: (directory / "clips.csv").write_text("x\n"))
    with pytest.raises(InputError, match=r"clips\.csv"):
        import_episodes(tmp_path, "scripts", ["ep1"])
    assert not (tmp_path / "show").exists()


def test_workspace_inside_output_is_rejected_before_transcription(tmp_path):
    workspace = Workspace.open(tmp_path / "show/.phmr")
    with pytest.raises(InputError, match="would contain the workspace"):
        import_show(None, None, tmp_path / "show", videos=tmp_path, transcribe=True, workspace=workspace)
