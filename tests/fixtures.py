"""Shared test helpers: running the CLI, generating media and tables, and polling."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import psutil

from phmr.cli.main import main
from phmr.features.video.ffmpeg_version import get_ffmpeg_version

FAST_OPTIONS = ["--preset", "demo", "--set", "train.epochs=2", "--set", "video.backbone_3d=none"]
# The cheapest complete run: three reasoners, and no feature extraction or personality predictor.
BEHAVIOR_ONLY = "--set=modalities=behavior"
PHMR_EXECUTABLE = str(Path(sys.executable).with_name("phmr"))


@dataclass
class CliResult:
    """A command's exit status and captured output. `out` and `err` are named as in pytest's `capsys`."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def get_computed_counts(self):
        """Return the number of computed items by stage, omitting stages that computed none."""
        return {stage: counts["computed"] for stage, counts in self.json["stages"].items() if counts["computed"]}


def run_cli(*arguments, status=0):
    """Run the CLI in this process, and assert that it exits with `status`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        exit_status = main([str(argument) for argument in arguments])
    assert exit_status == status, stderr.getvalue()
    return CliResult(exit_status, stdout.getvalue(), stderr.getvalue())


def make_set_options(*overrides):
    """Convert each `key=value` of `overrides` to a `--set` option."""
    return [f"--set={override}" for override in overrides]


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True)


def get_frame_passthrough_options():
    """Return the installed ffmpeg version's options for preserving frame timestamps."""
    version = get_ffmpeg_version(shutil.which("ffmpeg"), 60)
    option = "-vsync" if version and version < (5, 1) else "-fps_mode"
    return option, "passthrough"


def make_video(path, seconds=3, size="160x120", rate=10, source="testsrc2", options=("-c:v", "mpeg4", "-q:v", 3)):
    path.parent.mkdir(parents=True, exist_ok=True)
    run_ffmpeg("-f", "lavfi", "-i", f"{source}=size={size}:rate={rate}", "-t", seconds, *options, f"file:{path}")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flip_bit(path, offset=None):
    """Flip one bit of the byte at `offset`, which defaults to the middle of the file."""
    data = bytearray(path.read_bytes())
    if offset is None:
        offset = len(data) // 2
    data[offset] ^= 4
    path.write_bytes(data)


def get_environment_without_prefect():
    """Return `os.environ` without `PREFECT_*`, so that a subprocess doesn't connect to the shared test server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}


def create_api_client(url, secret):
    """Create Prefect's HTTP client, which retries the 503 that the server returns on concurrent database writes."""
    from prefect.client.base import PrefectHttpxSyncClient

    return PrefectHttpxSyncClient(base_url=url, auth=tuple(secret.split(":")), timeout=30)


def wait_until(condition, timeout=120):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after timeout={timeout} s"
        time.sleep(0.1)
    return result


def have_all_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))


def make_tiny_text_models(output_directory):
    """Save randomly initialized Hugging Face models, and return their paths by `model.*` setting name."""
    import tokenizers
    import torch
    import transformers

    characters = [chr(code) for code in range(33, 127)]
    tokens = ["[PAD]", "[UNK]", *characters, *(f"##{character}" for character in characters)]
    token_ids = {token: index for index, token in enumerate(tokens)}
    wordpiece = tokenizers.Tokenizer(tokenizers.models.WordPiece(token_ids, unk_token="[UNK]"))
    wordpiece.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=wordpiece, pad_token="[PAD]", unk_token="[UNK]")
    config = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config |= {"vocab_size": len(tokens), "initializer_range": 0.3}
    torch.manual_seed(0)
    networks = {
        "text_encoder": transformers.BertModel(transformers.BertConfig(**config)),
        "language_model": transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)),
    }
    for name, network in networks.items():
        network.save_pretrained(output_directory / name)
        tokenizer.save_pretrained(output_directory / name)
    shutil.copytree(output_directory / "text_encoder", output_directory / "line_encoder")
    return {name: str(output_directory / name) for name in (*networks, "line_encoder")}
