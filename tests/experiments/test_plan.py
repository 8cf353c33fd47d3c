"""The plan's job names and dependencies, without Prefect."""

import dataclasses

import pytest

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.experiments.plan import build_plan
from phmr.stages.demo import make_show
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot


def create_plan(directory, kind, *overrides):
    make_show(directory / "show", episodes=30, video=False)
    dataset = read_valid_dataset(directory / "show").dataset
    workspace = Workspace.open(directory / "workspace", "demo", overrides=list(overrides))
    snapshot = save_snapshot(workspace.results, dataset)
    return workspace, build_plan(workspace.settings, kind, dataset, snapshot, {})


def test_a_plan_is_frozen(tmp_path):
    _, plan = create_plan(tmp_path, "run")
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.notes = ()


def test_a_study_names_each_distinct_job_once_and_after_its_dependencies(tmp_path):
    _, plan = create_plan(tmp_path, "study", "study.folds=3", "study.seeds=2")
    jobs = plan.name_jobs()
    assert {"audit", "tokenizer, fold 2", "predicted types, seed 1, fold 0"} <= jobs.keys()
    earlier_refs = set()
    for job in jobs.values():
        assert job.key.ref not in earlier_refs
        assert {dependency.key.ref for dependency in job.get_dependencies()} <= earlier_refs
        earlier_refs.add(job.key.ref)
    assert {job.key.ref for job in plan.list_reasoner_jobs() + plan.list_predictor_jobs()} <= earlier_refs


def test_the_jobs_of_a_run_succeed_in_order_and_report_no_test_metrics(tmp_path):
    workspace, plan = create_plan(tmp_path, "run", "train.epochs=1")
    metrics = {}
    for name, job in plan.name_jobs().items():
        job.run(workspace)
        metrics[name] = job.get_metrics(workspace)
    assert metrics["audit"] == metrics["tokenizer"] == metrics["predicted types"] == {}
    assert metrics["personality predictor: D"].keys() == {"epochs", "best_dev_loss"}
    assert metrics["PRM, D+B, predicted types"].keys() == {"epochs", "best_dev_loss", "dev_accuracy"}
