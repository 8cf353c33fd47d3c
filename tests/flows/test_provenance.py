"""A model identifies its dataset and its training groups by content."""

import shutil
from pathlib import Path

import pytest

import phmr as library
from phmr.stages.demo import make_show

from fixtures import BEHAVIOR_ONLY, FAST_OPTIONS, read_rows, run_cli

pytestmark = pytest.mark.usefixtures("figure_stub")


@pytest.fixture(scope="module")
def text_run(server, small_show, tmp_path_factory):
    """Run once on a copy of `text_show`, and return the workspace and the model's name."""
    directory = tmp_path_factory.mktemp("provenance")
    dataset_directory = shutil.copytree(small_show, directory / "show", ignore=shutil.ignore_patterns("videos"))
    workspace = directory / "workspace"
    summary = run_cli("run", dataset_directory, "--workspace", workspace, *FAST_OPTIONS, BEHAVIOR_ONLY, "--json").json
    return workspace, summary["model"]


@pytest.fixture
def model(text_run, tmp_path):
    """Copy the workspace of `text_run` into the test's, and return the model's name."""
    workspace, model_name = text_run
    shutil.copytree(workspace, tmp_path / "workspace")
    return model_name


def copy_with_other_clip_names(dataset_directory, output_directory, splits):
    """Copy a synthetic show's tables with `ep0N` renamed to `film0N`, which gets the Nth of `splits`."""
    output_directory.mkdir()
    for path in dataset_directory.glob("*.*"):
        (output_directory / path.name).write_text(path.read_text().replace("ep0", "film0"))
    rows = "".join(f"film0{index},{split}\n" for index, split in enumerate(splits))
    (output_directory / "clips.csv").write_text(f"clip,split\n{rows}")
    return output_directory


def test_renamed_episodes_are_recognized(phmr, model, text_show, tmp_path):
    splits = ["test", "dev", "train", "train", "test", "train", "test", "train"]
    renamed = copy_with_other_clip_names(text_show, tmp_path / "renamed", splits)
    comparison = phmr("models", "compare", model, model, renamed).json
    assert (comparison["questions"], comparison["groups"]) == (12, 1)
    result = phmr("run", renamed, BEHAVIOR_ONLY, f"--set=start_from={model}", status=2)
    assert "would leak into the test split" in result.err

    phmr("predict", renamed, "--out", tmp_path / "all.jsonl")
    row_splits = {row["id"][:6]: row["split"] for row in read_rows(tmp_path / "all.jsonl")}
    assert [row_splits[f"film0{index}"] for index in (0, 1, 4, 6)] == ["train", "train", "dev", "test"]
    phmr("predict", renamed, "--out", tmp_path / "test.jsonl", "--split", "test")
    assert [row["id"] for row in read_rows(tmp_path / "test.jsonl")] == [f"film06-{index}" for index in range(12)]
    library_model = library.load_model(workspace=tmp_path / "workspace")
    assert list(library_model.predict(renamed, split="test")) == [f"film06-{index}" for index in range(12)]

    phmr("run", renamed, BEHAVIOR_ONLY)
    assert library.load_model(dataset=text_show, workspace=tmp_path / "workspace").name == model


def test_start_from_rejects_a_dataset_that_shares_one_episode(phmr, model, text_show, tmp_path):
    make_show(tmp_path / "other", episodes=20, video=False, seed=1)
    lines = [line for line in (text_show / "dialogue.jsonl").read_text().splitlines() if '"ep00"' in line]
    with (tmp_path / "other/dialogue.jsonl").open("a") as file:
        file.write("\n".join(lines).replace('"ep00"', '"crossover"'))
    assert "would leak" in phmr("run", tmp_path / "other", BEHAVIOR_ONLY, f"--set=start_from={model}", status=2).err


def test_a_format_3_model_recognizes_renamed_episodes_or_reports_missing_provenance(phmr, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store/samples/format-3-229295f", tmp_path, dirs_exist_ok=True)
    model = phmr("models", "list").json["champion"]
    renamed = copy_with_other_clip_names(tmp_path / "show", tmp_path / "renamed", ["test", "dev", "train"])
    arguments = ["models", "compare", model, model, renamed]
    assert "no labelled test question" in phmr(*arguments, status=2).err
    shutil.rmtree(tmp_path / "workspace/results")
    assert "this cast under other clip names" in phmr(*arguments, status=2).err


def test_load_model_needs_a_dataset_once_several_have_models(phmr, model, text_show, tmp_path):
    workspace = tmp_path / "workspace"
    other_show = tmp_path / "other"
    third_show = tmp_path / "third"
    assert library.load_model(workspace=workspace).name == model
    make_show(other_show, episodes=20, video=False, seed=1)
    with pytest.raises(library.InputError, match="no model was trained on this dataset"):
        library.load_model(dataset=other_show, workspace=workspace)

    other_model = phmr("run", other_show, BEHAVIOR_ONLY).json["model"]
    with pytest.raises(library.InputError, match=f"{other_model} for other; {model} for show"):
        library.load_model(workspace=workspace)
    assert library.load_model(dataset=text_show, workspace=workspace).name == model
    make_show(third_show, episodes=3, video=False, seed=2)
    assert "2 others have one" in phmr("predict", third_show, "--out", tmp_path / "out.jsonl", status=2).err


def test_predict_never_overwrites_a_table_of_its_dataset(phmr, text_show):
    result = phmr("predict", text_show, "--out", text_show / "questions.jsonl", "--overwrite", status=2)
    assert "one of phmr's inputs" in result.err
