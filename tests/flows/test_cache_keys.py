"""A cache key covers every input that affects its result, and no other."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel, ValidationError

from phmr import __file__ as package_file
from phmr.experiments.bundle import load_bundle
from phmr.experiments.cache_keys import list_keyed_sources
from phmr.experiments.jobs import Job
from phmr.experiments.settings import Settings
from phmr.features.text.model_identity import identify_text_model
from phmr.stages.settings import load_settings

from fixtures import BEHAVIOR_ONLY, FAST_OPTIONS, make_set_options, read_rows

pytestmark = pytest.mark.usefixtures("figure_stub")

REASONER_STAGES = {"train", "bundle", "report"}
NETWORK_STAGES = REASONER_STAGES | {"personality", "types"}
VIDEO_STAGES = NETWORK_STAGES | {"features"}
TRAIN_SETTING_VALUES = {
    "epochs": 3,
    "patience": 1,
    "seed": 1,
    "batch_size": 8,
    "learning_rate": 0.1,
    "fusion_learning_rate": 0.1,
    "weight_decay": 0.5,
    "warmup": 0.5,
    "calibrate": "false",
}
# For each setting: a changed value, and the stages that the change invalidates.
SETTING_CHANGES = {
    "video.backbone_2d": ("resnet18.a1_in1k", VIDEO_STAGES),
    "video.backbone_3d": ("slowfast_tiny", VIDEO_STAGES),
    "video.weights_2d": ("pretrained", VIDEO_STAGES),
    "video.weights_3d": ("pretrained", set()),  # There is no 3D backbone.
    "video.precision": ("float32", set()),
    "audio.encoder": ("unused", set()),
    "model.reasoner": ("fvta", REASONER_STAGES),
    "model.predictor": ("pretrained", NETWORK_STAGES),
    "model.width": (16, NETWORK_STAGES),
    "model.heads": (2, NETWORK_STAGES),
    "model.dropout": (0.3, NETWORK_STAGES),
    "model.word_match": ("true", REASONER_STAGES),
    "model.vocabulary_size": (200, NETWORK_STAGES | {"tokenizer"}),
    "model.max_tokens": (128, NETWORK_STAGES),
    "model.text_encoder": ("unused", set()),
    "model.language_model": ("unused", set()),
    "model.line_encoder": ("unused", set()),
    "model.transformer": ("unused", set()),
    "model.trained_layers": (1, set()),
    "model.context_tokens": (8, set()),
    "model.with_evidence": ("true", set()),
    "model.llm": ("unused", set()),
    "model.llm_url": ("http://127.0.0.1:1/v1", set()),
    "model.llm_prompt": ("{{ before }}", set()),
    "model.llm_context_characters": (10, set()),
    "model.llm_frames": (1, set()),
    "model.llm_orders": (1, set()),
    "model.llm_reply_tokens": (1, set()),
    "model.llm_concurrency": (1, set()),
    "model.llm_timeout": (1, set()),
    "anonymize": ("true", {"report"}),  # PRM never sees names, which a note says.
    "model.many_questions": (1, set()),
    "model.evidence": ("names", set()),
    **{f"train.{name}": (value, NETWORK_STAGES) for name, value in TRAIN_SETTING_VALUES.items()},
    **{f"other_train.{name}": (value, set()) for name, value in TRAIN_SETTING_VALUES.items()},
    "split.folds": (4, set()),
    "split.fold": (1, NETWORK_STAGES | {"tokenizer", "audit"}),
    "study.seeds": (2, set()),
    "study.folds": (3, set()),
    "study.tables": (5, set()),
    "study.models": ("prm", set()),
    "study.workers": (3, set()),
    "retrain.margin": (0.1, set()),
    "modalities": ("dialogue,video", REASONER_STAGES),
    "device": ("cpu", set()),
    "store": ("workspace/store", set()),
    "ray.address": ("local", set()),
    "ray.cpus": (2, set()),
    "ray.extraction_gpus": (1, set()),
    "ray.training_gpus": (1, set()),
    "forecast": ("true", NETWORK_STAGES | {"read", "tokenizer", "audit"}),
    "controls": ("false", {"bundle", "report"}),
    "traits": ("mbti", set()),
    "code": ("unused.py:Model", set()),
    "force": ("train", {"train", "report"}),
}


def iter_setting_names(settings, prefix=""):
    for name, value in settings:
        if isinstance(value, BaseModel):
            yield from iter_setting_names(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def make_pretrained_options(text_models):
    """Return the options that select the pretrained reasoner and predictor, with the paths in `text_models`."""
    model_settings = {"reasoner": "pretrained", "predictor": "pretrained", **text_models}
    return [f"--set=model.{name}={value}" for name, value in model_settings.items()]


def test_each_setting_invalidates_exactly_the_stages_that_depend_on_it(
    phmr, trained, small_show, text_models, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    # `test_custom_models`, `test_profiles` and `test_warm_start` cover these.
    other_settings = {"train_by_input", "model.own", "model.encoding_version", "video.own", "types_from", "start_from"}
    assert (
        set(iter_setting_names(load_settings(overrides=["other_train.seed=0"])))
        == SETTING_CHANGES.keys() | other_settings
    )
    encoder_option = f"--set=model.text_encoder={text_models['text_encoder']}"
    # With only 8 episodes, most folds have an empty split.
    monkeypatch.setattr("phmr.corpus.formats.dataset_reader.find_empty_splits", lambda dataset: [])
    invalidated_stages = {}
    for name, (value, _) in SETTING_CHANGES.items():
        dry_run = phmr("run", small_show, "--dry-run", encoder_option, f"--set={name}={value}")
        invalidated_stages[name] = set(dry_run.get_computed_counts())
    assert invalidated_stages == {name: stages for name, (_, stages) in SETTING_CHANGES.items()}


def test_a_source_edit_invalidates_only_the_stages_that_depend_on_the_file(trained, small_show, tmp_path):
    package_directory = shutil.copytree(Path(package_file).parent, tmp_path / "code/phmr")

    def list_pending_stages_after_editing(*relative_paths):
        for relative_path in relative_paths:
            with (package_directory / relative_path).open("a") as source:
                source.write("\nEDITED = True\n")
        program = "import sys; from phmr.cli.main import main; sys.exit(main())"
        arguments = ["run", small_show, "--dry-run", "--json", "--workspace", tmp_path / "workspace", *FAST_OPTIONS]
        environment = os.environ | {"PYTHONPATH": str(package_directory.parent)}
        stdout = subprocess.check_output([sys.executable, "-P", "-c", program, *arguments], env=environment)
        return {step["stage"] for step in json.loads(stdout)["plan"]}

    assert list_pending_stages_after_editing("models/reasoners/fvta.py", "features/video/extractor.py") == set()
    assert list_pending_stages_after_editing("models/reasoners/prm.py") == REASONER_STAGES
    assert list_pending_stages_after_editing("corpus/settings.py") == NETWORK_STAGES | {"tokenizer", "audit"}


def test_every_source_file_that_a_job_executes_is_in_its_key(phmr, show, text_models, monkeypatch):
    executed_files = set()
    run_job = Job.run

    def trace_job(job, runtime):
        sys.setprofile(lambda frame, *_: executed_files.add(frame.f_code.co_filename))
        try:
            return run_job(job, runtime)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Job, "run", trace_job)
    phmr("run", show, "--set=train.epochs=1", *make_pretrained_options(text_models), "--set=model.predictor=profile")
    package_directory = Path(package_file).parent
    executed = {path for path in map(Path, executed_files) if path.is_relative_to(package_directory)}
    assert package_directory / "corpus/settings.py" in executed
    unkeyed = {path.relative_to(package_directory).as_posix() for path in executed - {*list_keyed_sources("train")}}
    # `ModelSpec.code_key` covers the networks. Modules of video extraction are only imported.
    assert {name for name in unkeyed if not name.startswith("features/video/")} == {
        "models/reasoners/pretrained.py",
        "models/predictors/profile.py",
    }


def test_editing_a_trait_label_recomputes_only_jobs_that_read_traits(phmr, trained, show, tmp_path):
    header, first_row, *rows = (show / "characters.csv").read_text().splitlines()
    name, old_type, *_ = first_row.split(",")
    new_type = "ESFP" if old_type != "ESFP" else "INTJ"
    (show / "characters.csv").write_text("\n".join([header, first_row.replace(old_type, new_type), *rows]))
    summary = phmr("run", show).json
    assert summary["stages"]["tokenizer"]["computed"] == 0
    assert summary["stages"]["train"] == {"computed": 2, "cached": 2, "failed": 0}
    vocabulary = load_bundle(tmp_path / "workspace/models" / summary["model"])[1]
    assert [character.mbti for character in vocabulary.characters if character.name == name] == [new_type]


def test_force_recomputes_a_stage_but_not_its_dependencies(phmr, trained, small_show):
    assert phmr("run", small_show, "--force", "train").get_computed_counts() == {"train": 4, "report": 1}
    result = phmr("run", small_show, "--force", "features", "--force", "audit")
    assert result.get_computed_counts() == {"features": 8, "audit": 1, "report": 1}
    assert "force.0" in phmr("run", small_show, "--force", "trian", status=2).err


def test_studies_that_differ_only_in_the_main_reasoner_get_separate_reports(phmr, text_show):
    def run_study(reasoner):
        options = make_set_options(f"model.reasoner={reasoner}", "train.epochs=1", "study.seeds=1", "study.workers=1")
        return phmr("study", text_show, "--tables", "4", BEHAVIOR_ONLY, *options)

    fvta_result = run_study("fvta")
    tvqa_result = run_study("tvqa")
    assert tvqa_result.get_computed_counts() == {"report": 1}
    assert fvta_result.json["verdicts"][0]["claim"].startswith("FVTA-adapt,")
    assert tvqa_result.json["verdicts"][0]["claim"].startswith("TVQA-adapt,")


def test_baselines_under_the_best_preset_use_paper_settings_with_overrides():
    train_settings = load_settings("best", overrides=["train.epochs=3"]).get_train_settings("prm")
    assert train_settings == load_settings("paper", overrides=["train.epochs=3"]).train


@pytest.mark.parametrize("changes", [{"devise": "cpu"}, {"device": "abacus"}])
def test_settings_replace_validates_its_changes(changes):
    with pytest.raises(ValidationError):
        Settings().replace(**changes)


def test_a_text_model_is_keyed_by_content_and_not_by_path(phmr, text_show, text_models, tmp_path):
    old_options = make_pretrained_options({name: tmp_path / "old" / name for name in text_models})
    new_options = make_pretrained_options({name: tmp_path / "new" / name for name in text_models})
    predict_arguments = ["predict", text_show, "--out", tmp_path / "out", "--overwrite"]

    def predict_rows(*options):
        phmr(*predict_arguments, *options)
        return read_rows(tmp_path / "out")

    shutil.copytree(Path(text_models["text_encoder"]).parent, tmp_path / "old")
    phmr("run", text_show, *old_options)
    expected_rows = predict_rows()
    (tmp_path / "old").rename(tmp_path / "new")
    assert "if it has moved" in phmr(*predict_arguments, status=2).err
    assert predict_rows(*new_options) == expected_rows
    assert phmr("run", text_show, *new_options).get_computed_counts() == {}
    assert predict_rows() == expected_rows
    with (tmp_path / "new/text_encoder/config.json").open("a") as config:
        config.write("\n")
    assert "train" in phmr("run", text_show, "--dry-run", *new_options).get_computed_counts()


def test_a_hub_models_key_includes_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--lab--encoder"
    for revision in ("a" * 40, "b" * 40):
        for relative_path, text in ((f"snapshots/{revision}/config.json", "{}"), ("refs/main", revision)):
            (repository / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (repository / relative_path).write_text(text)
        assert identify_text_model("lab/encoder") == f"lab/encoder@{revision}"
