"""The flows, callable from Python as from the command line.

`overrides` are `key=value` strings, or a mapping with dotted keys. Invalid input raises `InputError`. If some clips or
jobs fail, the others complete and `Incomplete` is raised, with the summary as its `summary`.
"""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, overload

from phmr.core.processes import reduce_garbage_collection
from phmr.flows.cached import load_cached_extraction, load_cached_retraining, load_cached_run, load_cached_study
from phmr.flows.summaries import ExtractSummary, RetrainSummary, RunSummary, StudySummary
from phmr.stages.settings import Overrides, PathInput, to_assignments
from phmr.stages.status import DryRun, explain_status, get_run_status
from phmr.stages.workspace import Workspace
from phmr.tasks.server.connection import connect_to_server, get_configured_api_url

__all__ = ["extract", "retrain", "run", "study"]

# Slow imports, which are made while the server starts.
_EXTRACTION_MODULES = ("phmr.models.backbones.timm_image",)
_TRAINING_MODULES = (*_EXTRACTION_MODULES, "phmr.experiments.reasoning", "phmr.report.page")


@reduce_garbage_collection()
def _run_unless_cached[Summary](
    flow_name: str,
    parameters: dict[str, Any],
    load_cached: Callable[[Workspace], Summary | None],
    modules: Sequence[str] = _TRAINING_MODULES,
) -> Summary:
    """Return the summary from `load_cached` if there is one, and else call the flow `flow_name` with `parameters`.

    With an external Prefect server, the flow is always called, so that the server records every command.
    """
    workspace = Workspace.open(*(parameters[name] for name in ("workspace", "preset", "config", "overrides")))
    if not get_configured_api_url():
        with suppress(OSError):  # The flow's tasks retry transient errors.
            summary = load_cached(workspace)
            if summary:
                return summary
    with connect_to_server(workspace.root, modules):
        # Resolved here, since Prefect reads its home directory when it is imported.
        return pkgutil.resolve_name(flow_name)(**parameters)


def _serialize_parameters(
    workspace: PathInput, preset: str, config: PathInput | None, overrides: Overrides
) -> dict[str, Any]:
    """Convert the parameters that all flows share to the JSON types that Prefect stores."""
    return {
        "workspace": fspath(workspace),
        "preset": preset,
        "config": fspath(config) if config else None,
        "overrides": to_assignments(overrides),
    }


@overload
def run(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
    cached_only: bool = False,
    dry_run: Literal[False] = False,
) -> RunSummary: ...
@overload
def run(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
    cached_only: bool = False,
    dry_run: bool,
) -> RunSummary | DryRun: ...
def run(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
    cached_only: bool = False,
    dry_run: bool = False,
) -> RunSummary | DryRun:
    """Read, extract, train and evaluate. A `dry_run` only lists what would be computed, and why."""
    if dry_run:
        runtime = Workspace.open(workspace, preset, config, overrides)
        return explain_status(runtime, get_run_status(runtime, Path(dataset)))
    parameters = _serialize_parameters(workspace, preset, config, overrides)
    parameters.update(dataset=fspath(dataset), cached_only=cached_only)
    load_cached = partial(load_cached_run, directory=Path(dataset), cached_only=cached_only)
    return _run_unless_cached("phmr.flows.end_to_end:run_flow", parameters, load_cached)


def study(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
    cached_only: bool = False,
) -> StudySummary:
    """Train and report the conditions of the paper's tables, and the controls."""
    parameters = _serialize_parameters(workspace, preset, config, overrides)
    parameters.update(dataset=fspath(dataset), cached_only=cached_only)
    load_cached = partial(load_cached_study, directory=Path(dataset), cached_only=cached_only)
    return _run_unless_cached("phmr.flows.experiments:study_flow", parameters, load_cached)


def retrain(
    dataset: PathInput,
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
) -> RetrainSummary:
    """Run the pipeline, compare its model with the champion, and decide on its promotion."""
    parameters = _serialize_parameters(workspace, preset, config, overrides)
    parameters.update(dataset=fspath(dataset))
    load_cached = partial(load_cached_retraining, directory=Path(dataset))
    return _run_unless_cached("phmr.flows.retraining:retrain_flow", parameters, load_cached)


def extract(
    sources: PathInput | Sequence[PathInput],
    *,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
) -> ExtractSummary:
    """Extract the features of `sources`: a dataset directory, or videos."""
    paths = [Path(sources)] if isinstance(sources, str | PathLike) else [Path(source) for source in sources]
    parameters = _serialize_parameters(workspace, preset, config, overrides)
    parameters.update(sources=[fspath(path) for path in paths])
    load_cached = partial(load_cached_extraction, sources=paths)
    return _run_unless_cached("phmr.flows.extraction:extract_flow", parameters, load_cached, _EXTRACTION_MODULES)
