"""A model is loaded only with weights that fit its class and match its key."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import transformers

from phmr.core.errors import InputError
from phmr.features.identity import identify_backbones
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.features.settings import VideoSettings
from phmr.features.text.model_identity import find_text_model, identify_text_model, pin_model_name
from phmr.importers import transcription
from phmr.models.backbones import SIGLIP, XCLIP, build_backbone
from phmr.models.hub_cache import refresh_revision
from phmr.models.pretrained_loading import load_pretrained

OPTION = "--set model.line_encoder="
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40


@pytest.fixture
def directory(text_models, tmp_path):
    return shutil.copytree(text_models["text_encoder"], tmp_path / "encoder")


def edit_weights(directory, edit):
    path = directory / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path, {"format": "pt"})


def load_encoder(name):
    return load_pretrained(transformers.AutoModel, str(name), OPTION)


QUERY_KEY = "encoder.layer.1.attention.self.query.weight"
MISMATCHES = {
    "missing embeddings": lambda state: {f"_orig_mod.{key}": value for key, value in state.items()},
    f"missing {QUERY_KEY}": lambda state: {key: value for key, value in state.items() if key != QUERY_KEY},
    f"wrong shape {QUERY_KEY}": lambda state: state | {QUERY_KEY: torch.zeros(3, 3)},
    "unexpected encoder.layer.0.gate.weight": lambda state: state | {"encoder.layer.0.gate.weight": torch.zeros(3)},
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_mismatched_weights_are_rejected_with_their_keys(directory, message):
    edit_weights(directory, MISMATCHES[message])
    with pytest.raises(InputError, match=rf"{message}.*model\.line_encoder"):
        load_encoder(directory)


def test_a_missing_pooler_and_an_unused_head_are_accepted(directory):
    edit_weights(directory, lambda state: {key: value for key, value in state.items() if "pooler" not in key})
    edit_weights(directory, lambda state: state | {"cls.predictions.transform.dense.weight": torch.zeros(3)})
    load_encoder(directory)


def test_an_encoder_is_refused_as_a_language_model(directory):
    with pytest.raises(InputError, match=r"missing cls\.predictions"):
        load_pretrained(transformers.AutoModelForCausalLM, str(directory), OPTION)


def test_a_tokenizer_without_its_files_is_refused(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="no vocabulary"):
        load_pretrained(transformers.AutoTokenizer, str(directory), OPTION)


def test_a_directory_with_a_non_zip_checkpoint_loads(directory):
    expected = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    (directory / "model.safetensors").unlink()
    torch.save(expected, directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(load_encoder(directory).state_dict(), expected, rtol=0, atol=0)


def test_a_mismatched_backbone_is_refused_before_its_cached_features_are_looked_up(directory, tmp_path):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.SiglipVisionConfig(**config).save_pretrained(directory)
    video = VideoSettings(backbone_2d=SIGLIP, backbone_3d="none", weights_2d=str(directory))
    with pytest.raises(InputError, match=r"missing.*video\.weights_2d"):
        identify_backbones(Runtime(root=tmp_path, settings=RuntimeSettings(video=video)), persist=True)


def test_a_mismatched_whisper_is_refused_even_if_its_transcript_is_stored(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(transcription, "_transcribe_video", lambda *_: b'[{"start": 0, "end": 1, "text": "noise"}]')
    (tmp_path / "a.mp4").touch()
    transformers.WhisperConfig(d_model=12, encoder_layers=1, decoder_layers=1).save_pretrained(directory)
    runtime = Runtime(root=tmp_path, settings=RuntimeSettings())
    with pytest.raises(InputError, match=r"missing.*whisper\W+DIRECTORY"):
        transcription.transcribe_videos(runtime, {"a": tmp_path / "a.mp4"}, str(directory), None)


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` in every repository, at the commit `server.commit`."""

    def do_GET(self):
        self.server.request_count += 1
        if "/resolve/" in self.path:
            body = self.server.files.get(self.path.split("/resolve/")[1].partition("/")[2])
        elif "/tree/" in self.path:
            body = b"[]"
        else:
            body = json.dumps({"id": "lab/model", "sha": self.server.commit}).encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
            body = b""
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(directory, tmp_path, monkeypatch):
    """A hub on loopback, with an empty cache and a timeout that overflows poll()."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in directory.iterdir()}
        server.commit = FIRST_COMMIT
        server.request_count = 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
            "HF_HUB_DOWNLOAD_TIMEOUT": 1_500_000_000,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        refresh_revision.cache_clear()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_downloads_under_a_huge_timeout_and_then_needs_no_request(hub):
    for is_cached in (False, True):
        hub.request_count = 0
        name = pin_model_name("lab/model")
        load_encoder(name)
        assert load_pretrained(transformers.AutoTokenizer, name, OPTION).tokenize("ab") == ["a", "##b"]
        assert (hub.request_count == 0) == is_cached


def test_a_timm_model_downloads_under_a_huge_timeout_and_then_needs_no_request(hub):
    torch.manual_seed(0)
    expected = timm.create_model("test_resnet.r160_in1k").state_dict()
    hub.files = {"model.safetensors": safetensors.torch.save(expected)}
    for is_cached in (False, True):
        hub.request_count = 0
        torch.testing.assert_close(build_backbone("test_resnet.r160_in1k", "pretrained").network.state_dict(), expected)
        assert (hub.request_count == 0) == is_cached


def test_weights_that_were_replaced_in_the_cache_are_refused(hub, tmp_path):
    load_encoder("lab/model")
    [path] = (tmp_path / "cache").rglob("model.safetensors")
    state = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save({key: value + 1 for key, value in state.items()}))
    with pytest.raises(InputError, match="modified since its download"):
        load_encoder("lab/model")


@pytest.mark.parametrize("revision", ["main", "v1.0", "aaaaaaa"])
def test_every_revision_is_resolved_to_a_commit(hub, revision):
    assert (
        identify_text_model(f"lab/model@{revision}")
        == pin_model_name(f"lab/model@{revision}")
        == f"lab/model@{FIRST_COMMIT}"
    )


def test_a_branch_moves_between_processes_and_an_old_bundle_keeps_the_cached_commit(hub, tmp_path):
    name = "lab/model@main"
    first_key = identify_text_model(name)
    hub.commit = SECOND_COMMIT
    assert identify_text_model(name) == first_key
    refresh_revision.cache_clear()
    assert find_text_model(Runtime(root=tmp_path, settings=RuntimeSettings()), "text_encoder", name, name) == first_key
    assert identify_text_model(name) == f"lab/model@{SECOND_COMMIT}"


def test_a_model_that_cant_be_downloaded_names_its_setting(hub):
    hub.files = {}
    with pytest.raises(InputError, match=r"model\.line_encoder.*DIRECTORY"):
        load_encoder("lab/model")


@pytest.mark.parametrize("name", [SIGLIP, XCLIP])
def test_a_missing_weights_directory_is_not_taken_for_a_hub_name(hub, name):
    assert not Path("lab/model").exists()
    with pytest.raises(InputError, match="no such directory"):
        build_backbone(name, "lab/model")
    assert hub.request_count == 0
