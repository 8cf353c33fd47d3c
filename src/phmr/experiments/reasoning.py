"""Trains a reasoner, and scores the dev and test questions with it."""

from pathlib import Path

import safetensors.numpy

from phmr.corpus.formats.layout import find_media
from phmr.corpus.records import SPLITS
from phmr.evaluation.metrics import is_above_chance
from phmr.experiments.fitting import create_encoder, save_training_result, train_network
from phmr.experiments.folds import FoldData
from phmr.experiments.results import PROJECTIONS_FILE, ReasonerResult
from phmr.experiments.warm_start import WarmStart, load_initial_weights
from phmr.features.runtime import Runtime
from phmr.models.layers import Reasoner
from phmr.models.settings import ModelSettings
from phmr.training.examples import (
    CastTraits,
    encode_questions,
    fit_projections,
    predict_option_probabilities,
    to_option_probabilities,
)
from phmr.training.settings import TrainSettings, View
from phmr.training.text_examples import create_frame_reader


def train_reasoner(
    runtime: Runtime,
    fold: FoldData,
    model: ModelSettings,
    train_settings: TrainSettings,
    view: View,
    *,
    predicted_traits: CastTraits,
    start: WarmStart | None,
    checkpoint_directory: Path,
    output_directory: Path,
) -> None:
    """Train `model.reasoner` on `view` of `fold`, and write its weights and `ReasonerResult` to `output_directory`.

    `predicted_traits` is empty unless `view.personality` is "predicted". `start` supplies initial weights.
    """
    dataset = fold.load_dataset(runtime)
    encoder = create_encoder(runtime, fold, model, view.modalities)
    if fold.directory:
        encoder.read_frames = create_frame_reader(find_media(fold.directory, []), dataset.settings.frame_rate)
    projections = fit_projections(runtime, encoder, dataset, view)
    if projections:
        (output_directory / PROJECTIONS_FILE).write_bytes(safetensors.numpy.save(projections.to_arrays()))

    questions = {split: dataset.labelled(split) for split in SPLITS}
    examples = {}
    for split in SPLITS:
        examples[split], _ = encode_questions(
            runtime, encoder, dataset, questions[split], view, predicted_traits, train_settings.seed, projections
        )
    sizes = encoder.get_sizes(view.modalities, examples["train"])

    def build_network() -> Reasoner:
        network = model.get_spec("reasoner").build(model, sizes)
        if start:
            load_initial_weights(start, network, encoder, sizes)
        return network

    title = "Training on options only" if view.context == "none" else f"Training with personality: {view.personality}"
    network, history, dev_logits = train_network(
        build_network, examples["train"], examples["dev"], train_settings, checkpoint_directory, title
    )
    dev_scores = to_option_probabilities(network, dev_logits, questions["dev"])
    test_scores = predict_option_probabilities(network, examples["test"], questions["test"])
    history = history.replace(learned=is_above_chance(dev_scores, questions["dev"]), notes=network.pop_notes())
    result = ReasonerResult(trainings=[history], dev=[dev_scores], test=[test_scores])
    save_training_result(network, result, output_directory)
