import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from phmr.corpus import fingerprint
from phmr.experiments import provenance
from phmr.stages.predict import predict
from phmr.stages.workspace import Workspace

SAMPLE = Path(__file__).parents[1] / "store/samples/format-4"


@pytest.mark.parametrize("is_champion", [True, False])
def test_predict_hashes_the_dataset_and_loads_the_provenance_once(is_champion, tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    workspace = Workspace.open(tmp_path / "workspace")
    if not is_champion:
        (workspace.registry.root / "history.json").unlink()
    hash_passages = Mock(wraps=fingerprint.hash_passages)
    load_bundle = Mock(wraps=provenance.load_bundle)
    monkeypatch.setattr(fingerprint, "hash_passages", hash_passages)
    monkeypatch.setattr(provenance, "load_bundle", load_bundle)

    assert predict(workspace, tmp_path / "show", tmp_path / "predictions.jsonl").questions
    assert hash_passages.call_count == 1
    assert load_bundle.call_count == 1
