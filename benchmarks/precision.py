"""The effect of half-precision features on dev accuracy, on the demo show with video as the only modality."""

from collections.abc import Iterator
from pathlib import Path

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.evaluation.metrics import compute_accuracy
from phmr.experiments.plan import build_plan
from phmr.features.extraction import extract_in_process
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import VideoSource
from phmr.stages.demo import make_show
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot

_OVERRIDES = [
    "video.backbone_2d=resnet50.a1_in1k",
    "video.weights_2d=pretrained",
    "video.backbone_3d=slowfast_r50",
    "modalities=video",
    "study.seeds=4",
]


def compare_precisions(directory: Path) -> Iterator[str]:
    show_directory = directory / "show"
    make_show(show_directory)
    dataset = read_valid_dataset(show_directory).dataset
    source = VideoSource.from_dataset(show_directory, dataset)
    for precision in ("auto", "float32"):
        overrides = [*_OVERRIDES, f"video.precision={precision}"]
        workspace = Workspace.open(directory / precision, "demo", overrides=overrides)
        extraction_plan = apply_plan(workspace, plan_extraction(workspace, source))
        features = extract_in_process(workspace, [extraction_plan]).features
        snapshot = save_snapshot(workspace.results, dataset)
        plan = build_plan(workspace.settings, "study", dataset, snapshot, features)
        plan.tokenizers[0].run(workspace)
        dev_questions = plan.folds[0].load_dataset(workspace).labelled("dev")
        seed_summaries = []
        for (job,) in plan.create_reasoner_jobs(plan.main):
            job.run(workspace)
            result = job.load_result(workspace)
            accuracy = compute_accuracy(result.dev[0], dev_questions)
            seed_summaries.append(f"{accuracy:.1%} ({min(result.trainings[0].dev_loss):.4f})")
        yield f"{precision}, dev accuracy (and minimum loss) of four seeds: {', '.join(seed_summaries)}"
