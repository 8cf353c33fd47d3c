"""Reasoners, predictors and backbones that are loaded as plugins from the user's files."""

import re
import shutil
from pathlib import Path

import pytest

from phmr import load_model
from phmr.core.errors import InputError, WorkError
from phmr.features.extraction import extract_in_process
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.stages.workspace import Workspace

from fixtures import BEHAVIOR_ONLY, make_set_options, read_rows

EXAMPLE_REASONER_PATH = Path(__file__).parents[2] / "examples/own_reasoner.py"
BACKBONE_AND_PREDICTOR_SOURCE = """
import torch
from pydantic import BaseModel

import phmr
from strides import STRIDE


class Colours(phmr.Backbone):
    frames, crop = (16,), True

    class Settings(BaseModel):
        cells: int = 2

    def __init__(self, *, settings, weights):
        super().__init__(mean=[0.5] * 3, std=[0.25] * 3)
        self.cells, self.width = settings.cells, 3 * settings.cells**2

    def forward(self, pixels):
        images = self.scaled(pixels[:, 0, ::STRIDE]).permute(0, 3, 1, 2)
        return torch.nn.functional.adaptive_avg_pool2d(images, self.cells).flatten(1)


class Mixing(Colours):
    def forward(self, pixels):
        return super().forward(pixels) - super().forward(pixels).mean(0)


class Words(phmr.Predictor):
    def __init__(self, *, settings, sizes):
        super().__init__()
        self.embed = phmr.Embedder(sizes=sizes, width=settings.width)
        self.types = torch.nn.Linear(settings.width, 2**sizes.traits)

    def forward(self, batch):
        return self.types(phmr.masked_mean(self.embed.stream("dialogue", batch), batch.streams["dialogue"].mask))
"""


@pytest.fixture
def reasoner_path(tmp_path):
    return Path(shutil.copy(EXAMPLE_REASONER_PATH, tmp_path / "custom.py"))


@pytest.fixture
def reasoner_option(reasoner_path):
    return f"--set=model.reasoner={reasoner_path}:MeanMatch"


def replace_in_file(path, old="** 0.5", new="** 0.6"):
    path.write_text(path.read_text().replace(old, new))


def parse_suggested_option(error_message):
    """Return the `--set code=...` option that `error_message` suggests."""
    return "--set=" + re.search(r"--set (code=\S+), or", error_message)[1]


@pytest.mark.usefixtures("figure_stub")
def test_a_source_edit_or_setting_retrains_only_the_custom_reasoner(phmr, trained, small_show, reasoner_path, tmp_path):
    def run_reasoner(path, *options):
        return phmr("run", small_show, f"--set=model.reasoner={path}:MeanMatch", *options).get_computed_counts()

    retraining_counts = {"train": 4, "bundle": 1, "report": 1}
    assert phmr("models", "check", f"{reasoner_path}:MeanMatch").json["ignores"] == []
    assert run_reasoner(reasoner_path) == retraining_counts
    assert run_reasoner(shutil.copy(reasoner_path, tmp_path / "moved.py")) == {}
    assert run_reasoner(reasoner_path, "--set=model.own.MeanMatch.width=32", "--dry-run") == {}
    assert run_reasoner(reasoner_path, "--set=model.own.MeanMatch.width=8", "--dry-run") == retraining_counts
    replace_in_file(reasoner_path)
    assert run_reasoner(reasoner_path) == retraining_counts
    assert phmr("run", small_show).get_computed_counts() == {}


@pytest.mark.usefixtures("figure_stub")
def test_a_source_edit_during_training_is_reported_and_caches_no_result(phmr, text_show, reasoner_path):
    # The network's constructor appends to its source file, once.
    replace_in_file(reasoner_path, "super().__init__()", "super().__init__(); edit_source()")
    with reasoner_path.open("a") as file:
        file.write(
            "\ndef edit_source():\n"
            "    import os, pathlib\n"
            "    if not os.path.exists(marker := __file__ + '.edited'):\n"
            "        pathlib.Path(marker).touch()\n"
            "        pathlib.Path(__file__).write_text(pathlib.Path(__file__).read_text() + '# edited')\n"
        )
    original_source = reasoner_path.read_text()
    options = make_set_options(f"study.models={reasoner_path}:MeanMatch", "study.seeds=1", "study.workers=1")
    arguments = ["study", text_show, "--tables", "4", BEHAVIOR_ONLY, *options]
    assert "edited" in phmr(*arguments, status=1).err
    reasoner_path.write_text(original_source)
    assert phmr(*arguments).get_computed_counts()["train"] == 1


def test_a_study_on_workers_compares_a_custom_reasoner_with_prm(phmr, text_show, reasoner_path, monkeypatch):
    monkeypatch.chdir(reasoner_path.parent)
    options = make_set_options("study.models=prm,custom.py:MeanMatch", "study.seeds=1", "study.workers=2")
    summary = phmr("study", text_show, "--tables", "4", BEHAVIOR_ONLY, *options).json
    assert [row["Model"] for row in summary["tables"]["table-4"]] == ["Mean match, B", "PRM, B"]
    assert summary["verdicts"][0]["claim"] == "PRM, against Mean match"
    assert "A comparison that names no model is of PRM, which is `model.reasoner`." in summary["notes"]


@pytest.mark.usefixtures("any_model_is_eligible", "figure_stub")
def test_a_saved_model_imports_only_plugins_named_in_settings(
    phmr, text_show, reasoner_path, reasoner_option, tmp_path
):
    predict_arguments = ["predict", text_show, "--out", tmp_path / "out", "--overwrite"]

    def predict_rows(option):
        phmr(*predict_arguments, option)
        return read_rows(tmp_path / "out")

    champion = phmr("retrain", text_show, BEHAVIOR_ONLY, reasoner_option).json["model"]
    expected_rows = predict_rows(reasoner_option)
    import_marker = tmp_path / "imported"
    replace_in_file(reasoner_path, "import phmr", f"import phmr\nopen({str(import_marker)!r}, 'w').close()")
    assert "only if you name it" in phmr(*predict_arguments, status=2).err
    assert phmr("models", "list").json["champion"] == champion
    assert not import_marker.exists()
    assert "has changed since" in phmr(*predict_arguments, reasoner_option, status=2).err
    bundled_code = f"code={tmp_path}/workspace/models/{champion}/code/custom.py:MeanMatch"
    assert predict_rows(f"--set={bundled_code}") == expected_rows
    # The edit changes no prediction, and the champion is compared through its stored dev scores.
    assert phmr("retrain", text_show, BEHAVIOR_ONLY, reasoner_option).json["decision"]["difference"][0] == 0
    reasoner_path.unlink()
    assert bundled_code in phmr(*predict_arguments, status=2).err


@pytest.mark.usefixtures("figure_stub")
def test_plugins_with_equal_file_names_in_two_directories_are_both_bundled(phmr, text_show, tmp_path):
    sources = {"a": f"{EXAMPLE_REASONER_PATH.read_text()}\nimport strides\n", "b": BACKBONE_AND_PREDICTOR_SOURCE}
    for stride, (directory_name, source) in enumerate(sources.items()):
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "nets.py").write_text(source)
        (tmp_path / directory_name / "strides.py").write_text(f"STRIDE = {stride}\n")
    plugin_options = make_set_options(
        f"model.reasoner={tmp_path}/a/nets.py:MeanMatch", f"model.predictor={tmp_path}/b/nets.py:Words"
    )
    phmr("run", text_show, *plugin_options)
    predict_arguments = ["predict", text_show, "--types=predicted", "--out"]
    phmr(*predict_arguments, tmp_path / "before", *plugin_options)
    for directory_name in sources:
        shutil.rmtree(tmp_path / directory_name)
    code_option = parse_suggested_option(phmr(*predict_arguments, tmp_path / "after", status=2).err)
    phmr(*predict_arguments, tmp_path / "after", code_option)
    assert read_rows(tmp_path / "after") == read_rows(tmp_path / "before")


@pytest.mark.usefixtures("figure_stub")
def test_suggested_options_allow_comparing_two_versions_of_a_plugin(phmr, text_show, reasoner_path, reasoner_option):
    original_model = phmr("run", text_show, BEHAVIOR_ONLY, reasoner_option).json["model"]
    replace_in_file(reasoner_path)
    edited_model = phmr("run", text_show, BEHAVIOR_ONLY, reasoner_option).json["model"]
    arguments = ["models", "compare", original_model, edited_model, text_show]
    first_suggestion = parse_suggested_option(phmr(*arguments, status=2).err)
    second_suggestion = parse_suggested_option(phmr(*arguments, first_suggestion, status=2).err)
    assert phmr(*arguments, second_suggestion).json["questions"]


@pytest.mark.usefixtures("figure_stub")
def test_a_plugins_data_file_is_hashed_and_bundled(phmr, text_show, reasoner_path, reasoner_option, tmp_path):
    open_expression = 'open(__file__.replace("custom.py", "power.txt"))'
    replace_in_file(reasoner_path, "** 0.5", f"** float({open_expression}.read())")
    replace_in_file(reasoner_path, "super().__init__()", f"super().__init__(); {open_expression}.close()")
    data_path = tmp_path / "power.txt"
    data_path.write_text("0.5")
    run_arguments = ["run", text_show, reasoner_option, "--set=train.epochs=1"]
    assert 'DATA_FILES = ["power.txt"]' in phmr(*run_arguments, status=2).err

    replace_in_file(reasoner_path, "import phmr\n", 'import phmr\nDATA_FILES = ["power.txt"]\n')
    phmr(*run_arguments)
    phmr("predict", text_show, "--out", tmp_path / "before", reasoner_option)
    model = load_model(workspace=tmp_path / "workspace", overrides={"code": f"{reasoner_path}:MeanMatch"})

    data_path.write_text("0.1")
    assert phmr(*run_arguments, "--dry-run").get_computed_counts()["train"] == 4
    with pytest.raises(InputError, match="has changed since") as error_info:
        model.ask(["Ana waves.", "Ana laughs."])
    suggested_code = re.search(r'"code": "(\S+)"}, or', str(error_info.value))[1]
    phmr("predict", text_show, "--out", tmp_path / "after", f"--set=code={suggested_code}")
    assert read_rows(tmp_path / "after") == read_rows(tmp_path / "before")


def test_a_backbone_edited_after_planning_stores_no_features(small_show, tmp_path):
    (tmp_path / "nets.py").write_text(BACKBONE_AND_PREDICTOR_SOURCE)
    (tmp_path / "strides.py").write_text("STRIDE = 2\n")
    overrides = [f"video.backbone_2d={tmp_path}/nets.py:Colours", "video.backbone_3d=none"]
    workspace = Workspace.open(tmp_path / "workspace", "demo", overrides=overrides)
    plan = apply_plan(workspace, plan_extraction(workspace, resolve_video_source([small_show])))
    (tmp_path / "strides.py").write_text("STRIDE = 3\n")
    with pytest.raises(WorkError, match=r"Colours .* changed during the run"):
        extract_in_process(workspace, [plan])
    assert not list(workspace.open_store().load_catalog())


@pytest.mark.usefixtures("figure_stub")
def test_a_backbone_and_a_predictor_load_from_a_package(phmr, show, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").touch()
    (tmp_path / "lab/nets.py").write_text(BACKBONE_AND_PREDICTOR_SOURCE)
    (tmp_path / "strides.py").write_text("STRIDE = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert phmr("models", "check", "lab.nets:Colours").json["kind"] == "backbone"
    assert phmr("models", "check", "lab.nets:Words").json["kind"] == "predictor"
    assert "other windows" in phmr("models", "check", "lab.nets:Mixing", status=1).json["breaches"][0]

    plugin_options = make_set_options("video.backbone_2d=lab.nets:Colours", "model.predictor=lab.nets:Words")
    run_arguments = ["run", show, *plugin_options, "--set=train.epochs=1"]
    model = phmr(*run_arguments, "--set=video.own.Colours.cells=3").json["model"]
    ((label, width),) = {(row["backbone"], row["width"]) for row in phmr("features", "list").json["features"]}
    assert re.fullmatch(r"Colours \(code \w{8}, untrained\)", label)
    assert width == 27
    assert phmr(*run_arguments, "--dry-run").get_computed_counts()["features"] == 8

    assert "only if you name it" in phmr("personality", show, status=2).err
    speakers = phmr("personality", show, *plugin_options).json["speakers"]
    assert len(speakers) == 32
    code_directory = tmp_path / "workspace/models" / model / "code"
    bundled_files = {str(path.relative_to(code_directory)) for path in code_directory.rglob("*.py")}
    assert bundled_files == {"lab/__init__.py", "lab/nets.py", "strides.py"}

    shutil.rmtree(tmp_path / "lab")
    (tmp_path / "strides.py").unlink()
    code_option = parse_suggested_option(phmr("personality", show, status=2).err)
    assert phmr("personality", show, code_option).json["speakers"] == speakers


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.reasoner=absent.py:Model", "no such file"),
        ("model.reasoner=custom.py:Absent", "has no class called Absent"),
        ("model.reasoner=custom.py", "package.module:Name or file.py:Name"),
        ("model.reasoner=custom.py:BaseModel", "subclass of phmr.Reasoner"),
        ("model.reasoner=broken.py:Model", "broken.py:2: ZeroDivisionError"),
        ("model.own.MeanMatch.depth=2", "no setting called 'depth'"),
        ("model.own.MeanMatch.width=wide", "valid integer"),
        ("model.own.Mean.width=2", "no setting names a class"),
    ],
)
def test_an_invalid_plugin_setting_is_reported(phmr, text_show, reasoner_path, monkeypatch, override, expected_message):
    monkeypatch.chdir(reasoner_path.parent)
    Path("broken.py").write_text("import phmr\n1 / 0\n")
    options = make_set_options("model.reasoner=custom.py:MeanMatch", override)
    assert expected_message in phmr("run", text_show, *options, status=2).err
