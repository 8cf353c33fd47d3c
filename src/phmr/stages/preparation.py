"""The steps from a dataset directory to an experiment plan. The flows and `get_run_status` share them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from phmr.core.errors import InputError, Problem
from phmr.corpus.formats.dataset_reader import collect_findings, read_valid_dataset
from phmr.corpus.modalities import Modality, is_dense
from phmr.corpus.problems import raise_errors
from phmr.corpus.records import Dataset
from phmr.corpus.splits import assign_splits
from phmr.evaluation.audit import find_identical_videos
from phmr.experiments.plan import ExperimentPlan, Kind, build_plan, list_fold_splits, list_model_settings
from phmr.experiments.warm_start import WarmStart, resolve_warm_start
from phmr.features.extractors import EXTRACTABLE
from phmr.features.plan import ExtractionPlan
from phmr.features.planning import plan_modalities
from phmr.features.settings import VideoSettings
from phmr.features.source import VideoSource, resolve_video_source
from phmr.features.video_summaries import VideoSummary
from phmr.models.backbones import MEAN_COLOR
from phmr.models.llm.identity import get_frame_count
from phmr.stages.imputation import apply_run_settings
from phmr.stages.workspace import Workspace
from phmr.store.results import Ref


@dataclass(frozen=True)
class RunInputs:
    """A validated dataset with the run's settings applied.

    `folds` are copies of `dataset` with each fold's splits. `findings` are the reader's warnings, and `start` is the
    resolved `start_from` model.
    """

    kind: Kind
    dataset: Dataset
    folds: list[Dataset]
    videos: VideoSource
    findings: Sequence[Problem]
    start: WarmStart | None


def drop_unread_features(workspace: Workspace, kind: Kind) -> Workspace:
    """If `llm` is the only reasoner, return `workspace` with settings that run no pretrained backbone.

    A model that reads frames needs the videos' windows and content keys, which a weightless backbone provides.
    """
    settings = workspace.settings
    if [model.reasoner for model in list_model_settings(settings, kind)] != ["llm"]:
        return workspace
    reads_frames = get_frame_count(settings.model) > 0
    modalities = tuple(name for name in settings.modalities if not is_dense(name) or (name == "video" and reads_frames))
    if not modalities:
        message = f"{settings.model.llm} reads none of modalities={','.join(settings.modalities)}"
        raise InputError(f"{message}; frames need a vision-language model, and for a server also model.llm_frames")
    video = VideoSettings(backbone_2d=MEAN_COLOR, backbone_3d="none")
    return workspace.replace(settings=settings.replace(modalities=modalities, video=video))


def read_run_inputs(workspace: Workspace, directory: Path, kind: Kind) -> RunInputs:
    """Read and validate the dataset in `directory`, under each split that a run or a study of `kind` uses."""
    splits = list_fold_splits(workspace.settings, kind)
    parsed = read_valid_dataset(directory, splits)
    dataset = apply_run_settings(workspace, directory, parsed.dataset)
    folds = [assign_splits(dataset, split) for split in splits]
    start = resolve_warm_start(workspace, workspace.settings.start_from, folds[0])
    videos = VideoSource.from_dataset(directory, folds[0])
    return RunInputs(kind, dataset, folds, videos, collect_findings(parsed), start)


def plan_dataset_extraction(
    workspace: Workspace,
    inputs: RunInputs,
    *,
    cached_only: bool = False,
    skip_incomplete: bool = False,
) -> list[ExtractionPlan]:
    """Plan the extraction of each dense modality. Reject a video that is in two splits before hours are spent on it."""
    plans = plan_modalities(
        workspace,
        inputs.videos,
        workspace.settings.modalities,
        cached_only=cached_only,
        skip_incomplete=skip_incomplete,
    )
    for plan in plans:
        if plan.modality in EXTRACTABLE:
            _reject_identical_videos(inputs, plan.sources)
    return plans


def plan_source_extraction(workspace: Workspace, sources: Sequence[Path]) -> list[ExtractionPlan]:
    """Plan the extraction of `sources`: a dataset directory, or videos. If no modality is dense, extract video."""
    modalities = workspace.settings.modalities
    if not any(map(is_dense, modalities)):
        modalities = ("video",)
    return plan_modalities(workspace, resolve_video_source(sources), modalities)


def build_experiment_plan(
    workspace: Workspace,
    inputs: RunInputs,
    snapshot: Ref,
    features: Mapping[Modality, Ref],
    video_summaries: Mapping[str, VideoSummary],
    notes: Sequence[str],
) -> ExperimentPlan:
    """Build the plan of jobs for the stored `snapshot` of `inputs.dataset`. The report shows `notes`."""
    # Unlike an extraction plan, the summaries also cover videos whose features are imported or unused.
    _reject_identical_videos(inputs, {clip: summary.source for clip, summary in video_summaries.items()})
    return build_plan(
        workspace.settings,
        inputs.kind,
        inputs.folds[0],
        snapshot,
        features,
        notes=notes,
        reader_findings=inputs.findings,
        start=inputs.start,
        videos=video_summaries,
        directory=inputs.videos.path,
    )


def _reject_identical_videos(inputs: RunInputs, content_keys: Mapping[str, str]) -> None:
    for fold in inputs.folds:
        raise_errors(find_identical_videos(fold, content_keys))
