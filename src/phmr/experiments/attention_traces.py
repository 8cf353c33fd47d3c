"""Runs test questions through a trained reasoner again, to record its attention weights for the report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file

from phmr.corpus.hiding import Scene
from phmr.corpus.modalities import Modality
from phmr.corpus.records import Question
from phmr.experiments.fitting import create_encoder, load_for_inference
from phmr.experiments.jobs import ReasonerJob
from phmr.features.runtime import Runtime
from phmr.store.feature_sets import get_row_times
from phmr.training.examples import encode_questions

# Over all folds.
_MAX_QUESTIONS = 500
_BATCH_SIZE = 32


@dataclass(frozen=True)
class AttentionTrace:
    """A test question with its masked context. `attention` maps the index of each visible line or row to a weight."""

    question: Question
    scene: Scene
    row_times: Mapping[Modality, np.ndarray]
    probabilities: list[float]
    attention: dict[Modality, dict[int, float]]


def trace_attention(runtime: Runtime, folds: Sequence[ReasonerJob]) -> list[AttentionTrace]:
    """Trace the first test questions of each job in `folds`, with the attention for the predicted option."""
    traces = []
    for job in folds:
        traces += _trace_job(runtime, job, max_questions=max(1, _MAX_QUESTIONS // len(folds)))
    return traces


@torch.no_grad()
def _trace_job(runtime: Runtime, job: ReasonerJob, max_questions: int) -> list[AttentionTrace]:
    dataset = job.fold.load_dataset(runtime)
    scores = job.load_result(runtime).test[0]
    questions = dataset.labelled("test")[:max_questions]
    encoder = create_encoder(runtime, job.fold, job.model, job.view.modalities)
    examples, scenes = encode_questions(runtime, encoder, dataset, questions, job.view, {})
    network = job.model.get_spec("reasoner").build(job.model, encoder.get_sizes(job.view.modalities, examples))
    network = load_for_inference(network, load_file(job.get_weights_path(runtime)), encoder.device)

    traces = []
    for question_indices in torch.arange(len(questions)).split(_BATCH_SIZE):
        batch = examples.get_batch(question_indices)
        weights_by_modality = network.compute_attention(batch)
        for batch_index, question_index in enumerate(question_indices.tolist()):
            question = questions[question_index]
            scene = scenes[question_index]
            probabilities = scores[question.id]
            predicted_option = probabilities.index(max(probabilities))
            attention: dict[Modality, dict[int, float]] = {}
            for modality, weights in weights_by_modality.items():
                stream = batch.streams[modality]
                line_indices = encoder.select_line_indices(scene, modality)
                is_valid = stream.mask[batch_index]
                step_lines = stream.line[batch_index, is_valid].tolist()
                step_weights = weights[batch_index, predicted_option, is_valid].tolist()
                # A line may span several steps, whose weights are summed.
                attention[modality] = defaultdict(float)
                for line, weight in zip(step_lines, step_weights):
                    attention[modality][line_indices[line]] += weight
            row_times = get_row_times(encoder.features, scene.clip)
            traces.append(AttentionTrace(question, scene, row_times, probabilities, attention))
    return traces
