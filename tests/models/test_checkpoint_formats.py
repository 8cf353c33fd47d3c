"""Checkpoints in PyTorch's non-zip format are read exactly, or refused."""

import pytest
import torch

from phmr.models.checkpoint_formats import read_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    matrix = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    tensors = {
        "matrix": matrix,
        "view": matrix[1:, ::2].T,
        "parameter": torch.nn.Parameter(matrix + 1),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        **{str(dtype): matrix.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.bool)},
    }
    torch.save({"tensors": tensors, "epoch": 3}, tmp_path / "model.pth", _use_new_zipfile_serialization=False)
    return tmp_path / "model.pth", tensors


def test_a_non_zip_checkpoint_round_trips(checkpoint):
    path, expected = checkpoint
    content = read_checkpoint(path)
    assert content["epoch"] == 3
    torch.testing.assert_close(content["tensors"], expected, rtol=0, atol=0)


def test_a_truncated_checkpoint_is_refused(checkpoint):
    path, _ = checkpoint
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        read_checkpoint(path)


def test_an_error_page_is_reported_as_no_checkpoint(tmp_path):
    (tmp_path / "model.pth").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="not in the zip format"):
        read_checkpoint(tmp_path / "model.pth")
