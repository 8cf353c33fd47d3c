import pytest

import phmr
from phmr.corpus.clip_names import infer_episode, infer_show

from fixtures import write_rows

SHOWS = ["Moon", "Up", "Alien", "24", "Star Trek", "Star Trek Voyager", "Blade Runner"]


@pytest.mark.parametrize(
    ("clip_name", "expected_show"),
    [
        *((name, "Moon") for name in ("moon", "Moon (2009)", "Moon_0012", "Moon.S01E02.Pilot", "Moon 1x02", "Moon-12")),
        *((name, "Moon") for name in ("MoonS01E02", "Moon2", "Moon (2009) - Episode 3", "Moon_clip7")),
        *((name, None) for name in ("Moonrise-Kingdom", "Up-in-the-Air", "Upgrade 01", "Aliens 01", "Moon Man 1x01")),
        *((name, None) for name in ("2400", "24 Hour Party People", "Blade Runner 2049", "Up 7th Avenue")),
        ("24 s01e01", "24"),
        ("Star Trek Voyager S01E01", "Star Trek Voyager"),
    ],
)
def test_only_an_episode_marker_may_follow_a_show_name(clip_name, expected_show):
    assert infer_show(clip_name, SHOWS) == expected_show


@pytest.mark.parametrize(
    ("clip_name", "expected_episode"),
    [
        ("s01e01_clip2", "s01e01"),
        ("friends_s06e24-25_seg02_clip_40", "friends_s06e24-25"),
        ("s01e01-02-kitchen", "s01e01"),
        ("Lost 1x10 beach", "Lost 1x10"),
        ("ep12b", "ep12"),
        ("Fargo_scene_03_shot2", "Fargo"),
        *((name, name) for name in ("ep12", "clip7", "video8917", "step3_left", "take_1920x1080")),
    ],
)
def test_an_episode_is_inferred_from_a_clip_name(clip_name, expected_episode):
    assert infer_episode(clip_name) == expected_episode


def write_dataset(directory, clip_names):
    rows = [{"clip": name, "start": 0, "end": 1, "speaker": "Sam", "text": "Hello."} for name in clip_names]
    write_rows(directory / "dialogue.jsonl", rows)
    return directory


def test_a_sequel_does_not_get_the_cast_of_the_first_film(tmp_path):
    (tmp_path / "characters.csv").write_text("show,name,mbti\nMoon,Sam,INTJ\nLost,Sam,ESFP\n")
    dataset = phmr.load_dataset(write_dataset(tmp_path, ["Moon 2", "Moon", "Moonrise-Kingdom", "Lost 2"]))
    shows = {name: clip.show for name, clip in dataset.clips.items()}
    assert shows == {"Moon": "Moon", "Moon 2": None, "Moonrise-Kingdom": None, "Lost 2": "Lost"}


def test_clips_of_one_episode_share_a_split(tmp_path):
    names = [f"s01e{episode:02}_clip{index}" for episode in range(20) for index in range(4)]
    clips = phmr.load_dataset(write_dataset(tmp_path, names)).clips.values()
    assert len({(clip.name[:6], clip.split) for clip in clips}) == 20
    assert {clip.split for clip in clips} == {"train", "dev", "test"}


def test_explicit_splits_override_inferred_groups(tmp_path):
    (tmp_path / "clips.csv").write_text("clip,split\ns01e01_a,train\ns01e01_b,test\ns01e02_a,dev\n")
    clips = phmr.load_dataset(write_dataset(tmp_path, ["s01e01_a", "s01e01_b", "s01e02_a", "s01e02_b"])).clips
    assert [clip.split for clip in clips.values()] == ["train", "test", "dev", "dev"]
