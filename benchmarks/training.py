"""Training time of PRM at the paper's size against a plain PyTorch loop, including feature loading, and of a study."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from phmr.core.devices import select_training_dtype
from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.modalities import MODALITIES
from phmr.experiments.fitting import create_encoder, get_device, train_network
from phmr.experiments.plan import build_plan
from phmr.features.extraction import extract_in_process
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import VideoSource
from phmr.models.reasoners.prm import Prm
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot
from phmr.training.examples import encode_questions
from phmr.training.settings import View

from .synthetic_data import create_feature_dataset
from .timing import PHMR, time_command
from .training_baseline import BaselinePrm, QuestionDataset, collate_batch, train_baseline

_TRAIN_COUNT = 2634
_DEV_COUNT = 893
_EPOCH_COUNT = int(os.environ.get("EPOCHS", "5"))


def compare_with_baseline_loop(directory: Path) -> Iterator[str]:
    dataset_directory = create_feature_dataset(directory, _TRAIN_COUNT + _DEV_COUNT)
    workspace = Workspace.open(directory / "workspace")
    parsed_dataset = read_valid_dataset(dataset_directory).dataset
    source = VideoSource.from_dataset(dataset_directory, parsed_dataset)
    features = extract_in_process(workspace, [apply_plan(workspace, plan_extraction(workspace, source))]).features
    snapshot = save_snapshot(workspace.results, parsed_dataset)
    plan = build_plan(workspace.settings, "run", parsed_dataset, snapshot, features)
    plan.tokenizers[0].run(workspace)
    job = plan.get_reasoner_job()
    settings = job.train.replace(epochs=_EPOCH_COUNT, patience=_EPOCH_COUNT)
    dataset = job.fold.load_dataset(workspace)
    # Warm up, or CUDA initialization and the first optimizer's imports would count against whichever runs first.
    device = get_device(workspace)
    torch.optim.AdamW(torch.nn.Linear(1, 1, device=device).parameters()).step()

    start_time = time.perf_counter()
    encoder = create_encoder(workspace, job.fold, job.model, MODALITIES)
    loading_seconds = time.perf_counter() - start_time
    train_questions = dataset.questions[:_TRAIN_COUNT]
    dev_questions = dataset.questions[_TRAIN_COUNT:]
    view = View(modalities=MODALITIES)
    train = encode_questions(workspace, encoder, dataset, train_questions, view, {})[0]
    dev = encode_questions(workspace, encoder, dataset, dev_questions, view, {})[0]
    model_arguments = {"settings": workspace.settings.model, "sizes": encoder.get_sizes(MODALITIES, train)}
    checkpoint_directory = directory / "checkpoints"
    network, history, _ = train_network(
        lambda: Prm(**model_arguments), train, dev, settings, checkpoint_directory, "PRM"
    )
    phmr_seconds = loading_seconds + history.seconds
    yield f"{_EPOCH_COUNT} epochs on {device}: phmr {phmr_seconds:.1f} s, including {loading_seconds:.1f} s of loading"

    offsets = encoder.features["video"].compute_offsets()
    baseline_train = QuestionDataset(train, train_questions, offsets, directory / "features.h5")
    baseline_dev = QuestionDataset(dev, dev_questions, offsets, directory / "features.h5")
    # The comparison is valid only if both implementations compute the same logits.
    baseline_network = BaselinePrm(**model_arguments).to(device).eval()
    baseline_network.load_state_dict(network.state_dict())
    batch, _ = collate_batch([baseline_dev[index] for index in range(32)], device)
    expected_logits = baseline_network(batch)
    torch.testing.assert_close(network.eval()(dev.get_batch(torch.arange(32))), expected_logits, atol=2e-3, rtol=0)

    for name, network_class in {"the baseline PRM": BaselinePrm, "phmr's PRM": Prm}.items():
        seconds_by_dtype = {}
        for dtype in {torch.float32, select_training_dtype(device)}:
            start_time = time.perf_counter()
            network = network_class(**model_arguments).to(device)
            use_autocast = dtype != torch.float32
            train_baseline(network, baseline_train, baseline_dev, settings, directory / "baseline.pt", use_autocast)
            seconds_by_dtype[dtype] = time.perf_counter() - start_time
        timings = ", ".join(f"{seconds:.1f} s in {dtype}" for dtype, seconds in seconds_by_dtype.items())
        yield f"a plain loop over {name}: {timings}; {min(seconds_by_dtype.values()) / phmr_seconds:.2f}x at its best"


def time_full_study(directory: Path) -> Iterator[str]:
    """Time a study with four seeds at the paper's size. It takes many hours without a GPU."""
    dataset_directory = create_feature_dataset(directory, _TRAIN_COUNT + 2 * _DEV_COUNT)
    seconds = time_command(PHMR, "study", dataset_directory, "--set=study.seeds=4", cwd=directory)
    results_directory = directory / ".phmr/results"
    trainings = [*results_directory.glob("train/*"), *results_directory.glob("personality/*")]
    yield f"four seeds, {len(trainings)} trainings: {seconds:.0f} s"
