"""`phmr predict`: scores questions with a saved model, using the settings and feature recipe in its bundle."""

import json
from itertools import chain
from pathlib import Path
from typing import Literal

from phmr.core.errors import InputError
from phmr.core.filesystem import require_new_file, write_atomically
from phmr.core.settings import FrozenModel
from phmr.corpus.fingerprint import HashedDataset
from phmr.corpus.formats.dataset_reader import read_question_dataset
from phmr.corpus.records import SPLITS, Split
from phmr.evaluation.metrics import compute_accuracy, select_answer
from phmr.experiments.champions import find_model
from phmr.experiments.provenance import assign_model_splits, select_split_questions
from phmr.experiments.saved_model import SavedModel, Types
from phmr.stages.protected_inputs import iter_dataset_inputs, iter_workspace_inputs
from phmr.stages.workspace import Workspace


class PredictSummary(FrozenModel):
    """The result of `predict`. `accuracy` is over all labelled questions, and `split_accuracy` is per split."""

    model: str
    out: str
    questions: int
    accuracy: float | None
    split_accuracy: dict[Split, float]
    notes: list[str]


def predict(
    workspace: Workspace,
    directory: Path,
    out: Path,
    model: str | None = None,
    types: Types = "given",
    overwrite: bool = False,
    split: Split | None = None,
    format: Literal["phmr", "vlep"] = "phmr",
) -> PredictSummary:
    """Write one JSON line to `out` for each question of the dataset in `directory`, or of one `split` of it.

    `model` defaults to the dataset's champion or latest model. A group that the model was fitted on counts as `train`,
    whatever split the dataset now assigns to it. The `format` "vlep" is that of VLEP's evaluation server.
    """
    require_new_file(out, overwrite, chain(iter_dataset_inputs(directory), iter_workspace_inputs(workspace)))
    dataset = workspace.settings.apply_to(read_question_dataset(directory))
    hashed_dataset = HashedDataset(dataset)
    provenance = find_model(workspace.registry, model, hashed_dataset)
    saved_model = SavedModel(workspace, provenance.directory)
    declared_features = [directory / dataset.settings.features] if dataset.settings.features else []
    require_new_file(out, overwrite, [saved_model.directory, *declared_features])
    clip_splits = assign_model_splits(provenance, hashed_dataset, workspace.settings.split)
    questions = select_split_questions(dataset, clip_splits, split, directory)
    if format == "vlep":
        for question in questions:
            if not question.id.isdecimal():
                raise InputError(f"--format vlep needs VLEP's integer ids, not {question.id!r}", directory)
    scorer = saved_model.create_scorer(directory, dataset, {question.clip for question in questions})
    scores = scorer.predict_options(questions, types)

    lines = []
    for question in questions:
        probabilities = scores[question.id]
        answer = select_answer(probabilities)
        if format == "vlep":
            row = {"example_id": int(question.id), "pred_ans": -1 if answer is None else answer}
        else:
            row = {"id": question.id, "answer": answer, "probabilities": probabilities}
            row["split"] = clip_splits[question.clip]
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    write_atomically(out, "".join(lines).encode())

    labelled_questions = [question for question in questions if question.answer is not None]
    split_accuracy: dict[Split, float] = {}
    for split_name in SPLITS:
        split_questions = [question for question in labelled_questions if clip_splits[question.clip] == split_name]
        if split_questions:
            split_accuracy[split_name] = compute_accuracy(scores, split_questions)
    notes = [*scorer.notes, *scorer.warnings]
    if not model and not provenance.has_same_dataset(hashed_dataset):
        notes.append(f"No model was trained on this dataset, so model {saved_model.name} of another dataset is used.")
    return PredictSummary(
        model=saved_model.name,
        out=str(out),
        questions=len(questions),
        accuracy=compute_accuracy(scores, labelled_questions) if labelled_questions else None,
        split_accuracy=split_accuracy,
        notes=notes,
    )
