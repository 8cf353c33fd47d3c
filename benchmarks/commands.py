"""The wall time of every command on the demo show, where startup dominates."""

import time
from collections.abc import Iterator
from pathlib import Path

from phmr import flows

from .timing import PHMR, time_command

_COMMANDS = [
    "--help",
    "demo --out show",
    "check show",
    "predict show --out out.jsonl",
    "personality show",
    "models list",
    "features list",
    "features verify",
    "features gc --yes",
    "features export --format hdf5 --out out.h5",
    "features import out.h5",
]
_DRY_RUN_COMMAND = "run show --preset demo --dry-run"
_CACHED_COMMANDS = [
    "run show --preset demo",
    "extract show --preset demo",
    "retrain show --preset demo",
    "study show --preset demo --tables 6 --set study.seeds=1",
]


def _time_best_of_three(command: str, directory: Path) -> float:
    """Return the minimum wall time of three runs of `command`. The first run may fill the cache."""
    return min(time_command(PHMR, *command.split(), cwd=directory) for _ in range(3))


def time_commands(directory: Path) -> Iterator[str]:
    for command in _COMMANDS:
        yield f"phmr {command}: {time_command(PHMR, *command.split(), cwd=directory):.2f} s"
    dry_run_seconds = _time_best_of_three(_DRY_RUN_COMMAND, directory)
    yield f"phmr {_DRY_RUN_COMMAND}: {dry_run_seconds:.2f} s"
    for command in _CACHED_COMMANDS:
        seconds = _time_best_of_three(command, directory)
        yield f"phmr {command}, fully cached: {seconds:.2f} s, {seconds / dry_run_seconds:.1f} times the dry run"
    for ordinal in ("first", "second"):
        start_time = time.perf_counter()
        flows.run(directory / "show", workspace=directory / ".phmr", preset="demo")
        yield f"flows.run, fully cached, {ordinal} call: {time.perf_counter() - start_time:.2f} s"
