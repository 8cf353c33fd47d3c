"""Real workers, Ray and an S3 server, all on loopback. `make test-scale` runs these."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import httpx
import psutil
import pytest

from phmr.tasks.server.home import PrefectHome
from phmr.tasks.server.process import Server

from fixtures import FAST_OPTIONS, PHMR_EXECUTABLE, have_all_exited, wait_until

pytestmark = pytest.mark.scale
BIN_DIRECTORY = Path(sys.executable).parent
TWO_BACKBONE_OPTIONS = [*FAST_OPTIONS, "--set", "video.backbone_3d=slowfast_tiny", "--json"]


@pytest.fixture
def start_process():
    """A function that starts a process, which is killed with its children after the test."""

    def kill_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()

    def launch_process(*command, **options):
        process = stack.enter_context(subprocess.Popen([str(part) for part in command], **options))
        stack.callback(lambda: process.poll() is None and kill_process_tree(process))
        return process

    with ExitStack() as stack:
        yield launch_process


def run_phmr(*arguments):
    return json.loads(subprocess.check_output([PHMR_EXECUTABLE, *map(str, arguments)]))


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def test_a_process_worker_runs_every_deployment(show, tmp_path, start_process, monkeypatch):
    server = Server(PrefectHome(tmp_path / "prefect"), full=True)
    server.wait()
    for name, value in {"PREFECT_API_URL": server.url, "PHMR_DATASET": show, "PHMR_WORKSPACE": tmp_path / "w"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", server.secret)
    monkeypatch.setenv("PREFECT_WORKER_QUERY_SECONDS", "1")
    shutil.copy(Path(__file__).parents[2] / "deployments/prefect.yaml", tmp_path)
    try:
        start_process(
            BIN_DIRECTORY / "prefect", "worker", "start", "--pool", "phmr", "--type", "process", "--limit", "1"
        )
        wait_until(lambda: httpx.get(f"{server.url}/work_pools/phmr", auth=tuple(server.secret.split(":"))).is_success)
        subprocess.run([BIN_DIRECTORY / "prefect", "--no-prompt", "deploy", "--all"], cwd=tmp_path, check=True)
        overrides = ["train.epochs=1", "video.backbone_3d=none", "study.seeds=1", "study.tables=5"]
        parameters = json.dumps({"preset": "demo", "overrides": overrides})
        for name in ("extract", "run", "study", "retrain"):
            run = [
                "deployment",
                "run",
                f"phmr-{name}/{name}",
                "--params",
                parameters,
                "--watch",
                "--watch-interval",
                "1",
            ]
            subprocess.run([BIN_DIRECTORY / "prefect", *run], check=True, timeout=300)
    finally:
        server.stop()
    assert run_phmr("models", "list", "--workspace", tmp_path / "w", "--json")["champion"]


def test_ray_features_match_local_ones_after_a_worker_is_killed(server, small_show, tmp_path, start_process):
    run_phmr("extract", small_show, "--workspace", tmp_path / "local", *TWO_BACKBONE_OPTIONS)
    ray_options = ["--workspace", tmp_path / "ray", *TWO_BACKBONE_OPTIONS, "--set", "ray.address=local"]
    job = start_process(PHMR_EXECUTABLE, "extract", small_show, *ray_options, stdout=subprocess.PIPE)

    def list_busy_workers():
        with suppress(psutil.Error):
            return [
                child
                for child in psutil.Process(job.pid).children(recursive=True)
                if "extract" in "".join(child.cmdline()[:1])
            ]

    wait_until(lambda: list(tmp_path.glob("ray/store/manifests/*.json")))
    wait_until(lambda: len(list_busy_workers() or ()) == 2)
    children = psutil.Process(job.pid).children(recursive=True)
    list_busy_workers()[0].kill()
    assert json.loads(job.communicate(timeout=300)[0])["stages"]["features"]["failed"] == job.returncode == 0
    wait_until(lambda: have_all_exited(children), 30)
    for name in ("local", "ray"):
        run_phmr(
            "features",
            "export",
            "--format=hdf5",
            "--out",
            tmp_path / f"{name}.h5",
            "--workspace",
            tmp_path / name,
            "--json",
        )
    with h5py.File(tmp_path / "local.h5") as local, h5py.File(tmp_path / "ray.h5") as ray:
        assert len(ray) == 8
        assert all((local[clip][:] == ray[clip][:]).all() for clip in local)
    reasoner_option = f"--set=model.reasoner={Path(__file__).parents[2]}/examples/own_reasoner.py:MeanMatch"
    study_summary = run_phmr("study", small_show, *ray_options, reasoner_option, "--tables", "5", "--set=study.seeds=1")
    assert study_summary["stages"]["train"] == {"computed": 8, "cached": 0, "failed": 0}


def test_concurrent_s3_writers_complete_the_store_after_one_is_killed(
    server, show, tmp_path, start_process, monkeypatch
):
    import s3fs

    assert shutil.which("weed"), "install SeaweedFS: conda install -c conda-forge seaweedfs"
    ports = find_free_ports(8)
    options = [
        f"-{service}.port{suffix}" for service in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    ]
    endpoint = f"http://127.0.0.1:{ports[6]}"
    secrets = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in {**secrets, "AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "s3").mkdir()
    weed = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path / 's3'}"]
    weed += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false"]
    start_process(
        *weed, *(f"{option}={port}" for option, port in zip(options, ports)), cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    bucket = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)

    def is_s3_ready():
        with suppress(Exception):
            bucket.makedirs("features", exist_ok=True)
            bucket.pipe_file("features/ready", b"yes")
            return True

    wait_until(is_s3_ready)
    common_options = [*TWO_BACKBONE_OPTIONS, "--set", "store=s3://features/store"]
    frequent_commit_program = (
        "import sys, phmr.features.extraction as e, phmr.cli.main as m; e.COMMIT_SECONDS = 0.3; sys.exit(m.main())"
    )
    writers = [
        start_process(
            sys.executable, "-c", frequent_commit_program, "extract", show, "--workspace", tmp_path / n, *common_options
        )
        for n in "ab"
    ]
    wait_until(lambda: len(bucket.find("features/store/manifests")) >= 3)
    assert writers[0].poll() is None
    os.kill(writers[0].pid, signal.SIGKILL)
    assert writers[1].wait(300) == 0
    shutil.rmtree(show / "videos")
    assert run_phmr("features", "verify", "--workspace", tmp_path / "c", *common_options) == {"damaged": []}
    summary = run_phmr("run", show, "--cached-only", "--workspace", tmp_path / "c", *common_options)
    assert summary["stages"]["features"] == {"computed": 0, "cached": 8, "failed": 0}
