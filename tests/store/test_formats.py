"""`samples/format-N` is a workspace as that format's first release wrote it. Samples are never regenerated."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from phmr.store.checksums import write_checksummed_directory

SAMPLES = sorted(Path(__file__).with_name("samples").iterdir())


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_sample_workspace_is_valid_and_exportable(phmr, sample):
    assert phmr("features", "verify").json == {"damaged": []}
    assert phmr("extract", sample / "loose.mp4").json["stages"]["features"] == {"computed": 0, "cached": 1, "failed": 0}

    phmr("features", "export", "--format=hdf5", "--out", sample / "out.h5", "--from", "/data/features.h5")
    with h5py.File(sample / "out.h5") as file:
        assert list(file) == ["ep00", "ep01", "ep02"]
        for index, rows in enumerate(file.values()):
            assert (rows[:] == np.arange(36).reshape(6, 6) % (index + 3)).all()


def test_sample_workspace_has_a_champion(phmr, sample):
    assert phmr("models", "list").json["champion"]


def test_newer_store_format_is_rejected(phmr, sample):
    (sample / "workspace/store/format.json").write_text('{"format": 99}')
    assert "store has format version 99" in phmr("features", "list", status=2).err


def test_newer_bundle_format_is_rejected(phmr, sample):
    bundle = next(sample.glob("workspace/models/*/bundle.json"))
    with write_checksummed_directory(sample / "newer") as directory:
        (directory / "bundle.json").write_text(json.dumps({**json.loads(bundle.read_text()), "format": 99}))
    result = phmr("predict", sample / "show", "--out", sample / "out.jsonl", "--model", sample / "newer", status=2)
    assert "model has format version 99" in result.err
