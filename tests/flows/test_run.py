"""`phmr run` end to end, its caching, and the commands that use its model."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from phmr import flows
from phmr.core.errors import Incomplete

from fixtures import make_video, read_rows, write_rows


def test_a_first_run_computes_every_stage(finished_run):
    workspace, result = finished_run
    expected = {"read": 1, "features": 8, "audit": 1, "tokenizer": 1, "personality": 1, "types": 1, "train": 4}
    assert result.get_computed_counts() == expected | {"bundle": 1, "report": 1}
    assert set(result.json["accuracy"]) == {"dev", "test"}
    assert {"hamming_loss", "ranking_loss", "average_precision"} <= set(result.json["personality"])
    model_directory = workspace / "models" / result.json["model"]
    assert {path.suffix for path in model_directory.iterdir()} == {".json", ".safetensors"}
    assert "untrained" in Path(result.json["report"]).read_text(encoding="utf-8")


def test_a_moved_dataset_is_fully_cached_and_its_videos_are_hashed_once(phmr, trained, show, monkeypatch):
    assert phmr("run", show).get_computed_counts() == {}
    monkeypatch.setattr("phmr.features.identity.hash_video", None)
    result = phmr("run", show)
    assert (result.get_computed_counts(), result.json["model"]) == ({}, trained["model"])


@pytest.mark.usefixtures("figure_stub")
def test_a_new_seed_retrains_without_extracting(phmr, trained, small_show):
    dry_run = phmr("run", small_show, "--set", "train.seed=1", "--dry-run")
    assert dry_run.json["plan"][0]["why"] == "changed since the last run: train.seed"
    expected = {"personality": 1, "types": 1, "train": 4, "bundle": 1, "report": 1}
    assert dry_run.get_computed_counts() == expected
    assert phmr("run", small_show, "--set", "train.seed=1").get_computed_counts() == expected
    assert phmr("run", small_show, "--dry-run").json["plan"] == []


def test_a_deleted_result_is_recomputed(phmr, trained, small_show, tmp_path):
    shutil.rmtree(next((tmp_path / "workspace/results/train").iterdir()))
    assert phmr("run", small_show).get_computed_counts() == {"train": 1}


def test_only_a_replaced_video_is_extracted_again(phmr, trained, show):
    phmr("extract", show)
    make_video(show / "videos/ep03.mp4", 9)
    plan = phmr("run", show, "--dry-run").json["plan"]
    assert {"stage": "features", "what": "ep03", "why": "the video changed"} in plan
    assert phmr("extract", show).json["stages"]["features"] == {"computed": 1, "cached": 7, "failed": 0}
    assert phmr("features", "gc").json["removed"] is False


def test_a_new_backbone_preserves_other_backbones_features(phmr, trained, small_show):
    rows_before = phmr("features", "list").json["features"]
    phmr("extract", small_show / "videos/ep00.mp4", "--set", "video.backbone_3d=slowfast_tiny")
    rows_after = phmr("features", "list").json["features"]
    assert [row["backbone"] for row in rows_after if row not in rows_before] == ["slowfast_tiny (untrained)"]


@pytest.mark.usefixtures("figure_stub")
def test_cached_only_requires_features_but_not_videos(phmr, show):
    assert "ep00: no features" in phmr("run", show, "--cached-only", status=1).err
    phmr("extract", show)
    shutil.rmtree(show / "videos")
    stages = phmr("run", show, "--cached-only", "--set=train.epochs=1").json["stages"]
    assert (stages["features"]["cached"], stages["train"]["computed"]) == (8, 4)


@pytest.mark.usefixtures("figure_stub")
def test_a_corrupt_video_fails_alone_and_is_the_only_one_retried(phmr, show, tmp_path):
    video_path = show / "videos/ep02.mp4"
    video_bytes = video_path.read_bytes()
    video_path.write_bytes(video_bytes[:3000])
    result = phmr("run", show, status=1)
    assert result.json["stages"]["features"] == {"computed": 7, "cached": 0, "failed": 1}
    assert "ep02.mp4: truncated" in result.err
    overrides = {"video": {"backbone_3d": "none"}}
    with pytest.raises(Incomplete) as error_info:
        flows.extract(show, workspace=tmp_path / "workspace", preset="demo", overrides=overrides)
    assert list(error_info.value.summary.failures) == ["ep02"]
    video_path.write_bytes(video_bytes)
    stages = phmr("run", show, "--set=modalities=video", "--set=train.epochs=1").json["stages"]
    assert stages["features"] == {"computed": 1, "cached": 7, "failed": 0}


def test_a_dataset_with_only_questions_runs_and_notes_its_missing_modalities(phmr, text_show):
    for file_name in ("dialogue.jsonl", "behaviors.jsonl", "characters.csv"):
        (text_show / file_name).unlink()
    notes = " ".join(phmr("run", text_show).json["notes"])
    assert all(f"no {modality}" in notes for modality in ("dialogue", "video", "behavior"))


def test_predict_scores_every_question_with_the_saved_settings(phmr, trained, show, tmp_path):
    questions = read_rows(show / "questions.jsonl")
    write_rows(show / "questions.jsonl", [question | {"answer": None} for question in questions])
    output_path = tmp_path / "out.jsonl"
    phmr("predict", show, "--out", output_path, "--set", "model.width=8", "--set", "video.backbone_2d=resnet18")
    predictions = read_rows(output_path)
    assert [prediction["id"] for prediction in predictions] == [question["id"] for question in questions]
    assert all(sum(prediction["probabilities"]) == pytest.approx(1) for prediction in predictions)
    is_correct = [
        prediction["answer"] == question["answer"]
        for prediction, question in zip(predictions, questions)
        if question["clip"] >= "ep06"
    ]
    assert np.mean(is_correct) == pytest.approx(trained["accuracy"]["test"])
    assert "already exists" in phmr("predict", show, "--out", output_path, status=2).err
    phmr("predict", show, "--out", output_path, "--overwrite", "--types", "predicted")
    assert read_rows(output_path) != predictions


@pytest.mark.parametrize("export_format", ["hdf5", "npz"])
@pytest.mark.usefixtures("figure_stub")
def test_exported_and_reimported_features_give_the_same_accuracy(phmr, trained, text_show, tmp_path, export_format):
    phmr("features", "export", "--format", export_format, "--out", tmp_path / "out")
    if export_format == "hdf5":
        with h5py.File(tmp_path / "out") as file:
            assert (len(file), file["ep00"].shape, file["ep00"].dtype) == (8, (6, 96), np.float16)
    shutil.rmtree(tmp_path / "workspace")
    phmr("features", "import", tmp_path / "out")
    summary = phmr("run", text_show).json
    assert (summary["stages"]["features"]["cached"], summary["accuracy"]) == (8, trained["accuracy"])


def test_predict_rejects_features_of_another_recipe(phmr, trained, text_show, tmp_path):
    (tmp_path / "custom.toml").write_text('name = "custom"\nstep = 1.5\nwidths = [96]\n')
    np.savez(tmp_path / "ep00.npz", features=np.ones((6, 96)))
    phmr("features", "import", tmp_path / "ep00.npz", "--recipe", tmp_path / "custom.toml")
    assert "these would be of imported custom" in phmr("predict", text_show, "--out", tmp_path / "out", status=2).err


def test_personality_needs_no_questions(phmr, trained, show):
    (show / "questions.jsonl").unlink()
    speakers = phmr("personality", show).json["speakers"]
    utterances = {(row["speaker"], row["text"]) for row in read_rows(show / "dialogue.jsonl")}
    assert len(speakers) == 32
    for speaker in speakers:
        assert "".join(speaker["probabilities"]) == speaker["type"]
        assert {(speaker["name"], line["text"]) for line in speaker["lines"]} <= utterances
    assert "not for judging real people" in phmr("personality", show, json=False).out


def test_personality_marks_training_clips_and_reports_the_majority_baseline(phmr, trained, show):
    summary = phmr("personality", show).json
    for speaker in summary["speakers"]:
        first_line = speaker["lines"][0]
        assert speaker["trained_clips"] == first_line["trained_on"] == (first_line["clip"] < "ep04")
    assert summary["test_majority_loss"] == trained["personality"]["majority_loss"]

    unseen_speakers = [speaker for speaker in summary["speakers"] if not speaker["trained_clips"]]
    correct_count = 0
    for speaker in unseen_speakers:
        correct_count += sum(gold == predicted for gold, predicted in zip(speaker["given"], speaker["type"]))
    assert summary["agreement"]["model"] == correct_count
    assert summary["agreement"]["letters"] == 4 * len(unseen_speakers)
    stdout = phmr("personality", show, json=False).out
    assert f"{correct_count} of 64 dimensions are correct" in stdout
    assert "seen in training)" in stdout
    assert f"majority baseline ({summary['majority_type']})" in stdout


def test_pretrained_models_run_and_cache_their_text_features(phmr, text_show, text_models, tmp_path, monkeypatch):
    model_settings = {"reasoner": "pretrained", "predictor": "pretrained", **text_models}
    assignments = "".join(f"{name} = {json.dumps(value)}\n" for name, value in model_settings.items())
    (tmp_path / "best.toml").write_text(f"[model]\n{assignments}")
    phmr("run", text_show, "--config", tmp_path / "best.toml", "--set", "train.calibrate=true")
    monkeypatch.setattr("phmr.features.text.option_features.get_sentence_encoder", None)
    assert phmr("predict", text_show, "--out", tmp_path / "out").json["questions"] == 96
    assert len(phmr("personality", text_show).json["speakers"]) == 32
