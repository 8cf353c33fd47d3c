"""An episode keeps its split as its show grows."""

import random

import pytest

from phmr.corpus.records import SPLITS, Clip, Dataset, Line
from phmr.corpus.settings import DatasetSettings
from phmr.importers.show.splits import assign_episode_splits, record_splits

from fixtures import run_cli


def import_splits(episodes, workspace_root):
    """Assign and record the splits of `episodes`, which maps each clip name to a word that identifies its content."""
    clips = {
        name: Clip(name, name, dialogue=[Line(time, time + 1, f"Line {time} is about {word}.") for time in range(4)])
        for name, word in episodes.items()
    }
    dataset = Dataset(DatasetSettings(), [], [], clips)
    assign_episode_splits(dataset, workspace_root, None)
    record_splits(dataset, workspace_root)
    return {episodes[name]: clip.split for name, clip in clips.items()}


@pytest.mark.parametrize("first_count", [3, 6])
def test_appending_episodes_preserves_splits_across_workspaces(first_count, tmp_path):
    for show in range(40):
        names = [f"show{show} ep{number}" for number in range(1, 13)]
        before = import_splits({name: name for name in names[:first_count]}, tmp_path / f"{show}-before")
        after = import_splits({name: name for name in names}, tmp_path / f"{show}-after")
        assert set(before.values()) == set(SPLITS)
        assert before.items() <= after.items()


def test_renaming_and_inserting_episodes_preserves_splits_within_workspace(tmp_path):
    generator = random.Random(0)
    for show in range(20):
        words = [f"topic {generator.random()}" for _ in range(12)]
        before = import_splits({f"film {generator.random()}": word for word in words[:6]}, tmp_path / str(show))
        after = import_splits({f"film {generator.random()}": word for word in words}, tmp_path / str(show))
        assert before.items() <= after.items()


def test_import_show_keeps_the_splits_of_an_earlier_import(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()

    def import_show(titles, output_name):
        for title in titles:
            lines = [f"{('Ana', 'Bo')[index % 2]}: Line {index} of the {title} story." for index in range(30)]
            (scripts / f"{title}.txt").write_text("\n".join(lines))
        run_cli(
            "import", "show", "--scripts", scripts, "--out", tmp_path / output_name, "--workspace", tmp_path / "work"
        )
        rows = [row.split(",") for row in (tmp_path / output_name / "clips.csv").read_text().splitlines()[1:]]
        return {(group, split) for _, group, split, *_ in rows}

    assert import_show(["xenon", "yarrow", "zinc"], "first") <= import_show(["alder", "birch", "cedar"], "second")
