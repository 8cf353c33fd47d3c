import os
import shutil

import pytest

from phmr.core.devices import limit_threads
from phmr.stages.demo import make_show
from phmr.tasks.server.home import PrefectHome
from phmr.tasks.server.process import Server

from fixtures import FAST_OPTIONS, create_api_client, make_tiny_text_models, run_cli
from llm_fixtures import make_tiny_generative_models, serve_mock_llm


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=6, help="total number of SIGKILLs in tests/faults/test_kills.py")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    os.environ.pop("PREFECT_API_URL", None)
    os.environ.update(PREFECT_HOME=str(tmp_path_factory.mktemp("prefect")), DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")


@pytest.fixture(scope="session", autouse=True)
def _thread_limit():
    """Limit torch to one thread: tests run in parallel, and synchronization dominates for small networks."""
    with limit_threads(1):
        yield


@pytest.fixture(autouse=True)
def _working_directory(tmp_path_factory, monkeypatch):
    """Isolate each test's default workspace, `.phmr`."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def server(tmp_path_factory, _environment):
    """Start one Prefect server for the session, which phmr discovers through `PREFECT_API_URL`."""
    prefect_server = Server(PrefectHome(tmp_path_factory.mktemp("server")))
    os.environ.update(PREFECT_API_URL=prefect_server.url, PREFECT_API_AUTH_STRING=prefect_server.secret)
    prefect_server.wait()
    yield prefect_server
    del os.environ["PREFECT_API_URL"], os.environ["PREFECT_API_AUTH_STRING"]
    prefect_server.stop()


@pytest.fixture
def api(server):
    with create_api_client(server.url, server.secret) as client:
        yield client


@pytest.fixture
def phmr(server, tmp_path):
    """Return a function that runs a command with `FAST_OPTIONS` in the workspace `tmp_path / "workspace"`."""

    def run_command(*arguments, status=0, json=True):
        default_options = ["--workspace", tmp_path / "workspace", *FAST_OPTIONS, *(["--json"] if json else [])]
        # The defaults precede the test's options, so that those override them.
        option_indices = [index for index, argument in enumerate(arguments) if str(argument).startswith("--")]
        split_index = min(option_indices, default=len(arguments))
        return run_cli(*arguments[:split_index], *default_options, *arguments[split_index:], status=status)

    return run_command


@pytest.fixture(scope="session")
def small_show(tmp_path_factory):
    """Generate a dataset of 8 episodes with video: 4 train, 2 dev and 2 test."""
    dataset_directory = tmp_path_factory.mktemp("shows") / "small"
    make_show(dataset_directory, episodes=8)
    splits = ["train"] * 4 + ["dev"] * 2 + ["test"] * 2
    rows = "".join(f"ep0{index},{split}\n" for index, split in enumerate(splits))
    (dataset_directory / "clips.csv").write_text(f"clip,split\n{rows}")
    return dataset_directory


@pytest.fixture
def show(small_show, tmp_path):
    return shutil.copytree(small_show, tmp_path / "show")


@pytest.fixture
def text_show(show):
    shutil.rmtree(show / "videos")
    return show


@pytest.fixture(scope="session")
def finished_run(server, small_show, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("finished") / "workspace"
    return workspace, run_cli("run", small_show, "--workspace", workspace, *FAST_OPTIONS, "--json")


@pytest.fixture
def trained(finished_run, tmp_path):
    """Copy the workspace of a completed run on `small_show` into the test's, and return the run's summary."""
    shutil.copytree(finished_run[0], tmp_path / "workspace")
    return finished_run[1].json


@pytest.fixture
def any_model_is_eligible(monkeypatch):
    """Let `retrain` promote two-epoch models, which are at chance, to test how it compares them."""
    monkeypatch.setattr("phmr.experiments.promotion._find_disqualification", lambda runtime, plan: None)


@pytest.fixture
def figure_stub(monkeypatch):
    """Skip rendering the report's figures, which takes about a third of a small run."""
    monkeypatch.setattr("phmr.report.plots._render_svgs", lambda *arguments: "<svg></svg>")


@pytest.fixture(scope="session")
def text_models(tmp_path_factory):
    return make_tiny_text_models(tmp_path_factory.mktemp("text-models"))


@pytest.fixture(scope="session")
def generative_models(text_models, tmp_path_factory):
    return make_tiny_generative_models(text_models["language_model"], tmp_path_factory.mktemp("generative-models"))


@pytest.fixture
def llm_server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with serve_mock_llm() as mock_server:
        yield mock_server
