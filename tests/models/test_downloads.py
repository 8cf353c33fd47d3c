import hashlib
import io
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch

from phmr.core.errors import InputError
from phmr.models.backbones import build_backbone, slowfast


class CheckpointHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.end_headers()
        body = self.server.body
        self.wfile.write(body[: len(body) // 2] if self.server.is_truncating else body)

    def log_message(self, *arguments):
        pass


def serialize_weights(name, seed):
    torch.manual_seed(seed)
    is_slowfast = name == "slowfast_tiny"
    state = (slowfast.create_stock_network(name) if is_slowfast else timm.create_model(name)).state_dict()
    file = io.BytesIO()
    torch.save({"model_state": state} if is_slowfast else state, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


@pytest.fixture(params=["slowfast_tiny", "test_resnet.r160_in1k"])
def weights_server(request, tmp_path, monkeypatch):
    """A loopback server for a backbone's non-zip checkpoint. It sends half of it while `is_truncating` is set."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), CheckpointHandler) as server:
        server.name = request.param
        server.body = serialize_weights(server.name, seed=0)
        server.is_truncating = False
        sha256 = hashlib.sha256(server.body).hexdigest()
        filename = f"weights-{sha256[:8]}.pth"
        url = f"http://127.0.0.1:{server.server_port}/{filename}"
        if server.name == "slowfast_tiny":
            monkeypatch.setitem(slowfast.hub.checkpoint_paths, server.name, url)
            monkeypatch.setattr(slowfast, "PRETRAINED_SHA256", sha256)
        else:
            config = replace(timm.models.get_pretrained_cfg(server.name), url=url, hf_hub_id=None)
            monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, server.name, config)
        server.user_path = tmp_path / "hub" / "checkpoints" / filename
        server.user_path.parent.mkdir(parents=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load_parameters(weights_server):
    return torch.nn.utils.parameters_to_vector(build_backbone(weights_server.name, "pretrained").parameters())


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("fault", ["truncated", "other weights"])
def test_a_checksum_mismatch_is_rejected_and_not_cached(weights_server, tmp_path, fault):
    weights_server.is_truncating = fault == "truncated"
    weights_server.body = (
        serialize_weights(weights_server.name, seed=1) if fault == "other weights" else weights_server.body
    )
    with pytest.raises(InputError, match=r"could not get the pretrained weights.*SHA-256"):
        load_parameters(weights_server)
    assert list_files(tmp_path) == []


def test_a_replaced_download_is_downloaded_again(weights_server, tmp_path):
    expected = load_parameters(weights_server)
    [path] = list_files(tmp_path)
    path.write_bytes(serialize_weights(weights_server.name, seed=1))
    assert torch.equal(load_parameters(weights_server), expected)


def test_a_valid_file_in_torchs_cache_needs_no_download(weights_server, tmp_path):
    weights_server.user_path.write_bytes(weights_server.body)
    weights_server.is_truncating = True
    load_parameters(weights_server)
    assert list_files(tmp_path) == [weights_server.user_path]


def test_another_file_in_torchs_cache_is_neither_used_nor_changed(weights_server, tmp_path):
    user_bytes = serialize_weights(weights_server.name, seed=1)
    weights_server.user_path.write_bytes(user_bytes)
    weights_server.is_truncating = True
    with pytest.raises(InputError):
        load_parameters(weights_server)
    weights_server.is_truncating = False
    parameters = load_parameters(weights_server)
    assert weights_server.user_path.read_bytes() == user_bytes
    weights_server.user_path.unlink()
    assert torch.equal(load_parameters(weights_server), parameters)
