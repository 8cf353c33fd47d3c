from dataclasses import replace
from types import SimpleNamespace

import pytest

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.experiments import workers
from phmr.experiments.plan import build_plan
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot


@pytest.mark.parametrize(("question_copies", "expected"), [(1, 1), (10, 7), (1000, 5)])
def test_worker_count_follows_training_time_and_memory(text_show, tmp_path, monkeypatch, question_copies, expected):
    monkeypatch.setattr(workers, "_get_core_count", lambda: 8)
    monkeypatch.setattr(workers.psutil, "virtual_memory", lambda: SimpleNamespace(available=16 << 30))
    workspace = Workspace.open(tmp_path, overrides=["device=cpu", "study.models=prm", "study.seeds=1"])
    dataset = read_valid_dataset(text_show).dataset
    dataset = replace(dataset, questions=dataset.questions * question_copies)
    plan = build_plan(workspace.settings, "study", dataset, save_snapshot(workspace.results, dataset), {})
    assert workers.get_worker_count(workspace, plan) == expected
