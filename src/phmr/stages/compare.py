"""`phmr models compare`: a paired comparison of two saved models on the same questions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from phmr.core.errors import InputError
from phmr.core.settings import FrozenModel
from phmr.corpus.formats.dataset_reader import read_question_dataset
from phmr.corpus.records import Question, Split
from phmr.corpus.splits import assign_splits
from phmr.evaluation.metrics import score_prediction, select_answer
from phmr.evaluation.statistics import Interval, run_paired_test
from phmr.experiments.provenance import select_unseen_questions
from phmr.experiments.results import Scores
from phmr.experiments.saved_model import SavedModel, Types
from phmr.stages.workspace import Workspace


class Disagreement(FrozenModel):
    """A question for which two models predict different options. `answer` and `chosen` are indices into `options`."""

    id: str
    clip: str
    person: str | None
    options: tuple[str, ...]
    answer: int | None
    chosen: tuple[int | None, int | None]
    probabilities: tuple[list[float], list[float]]


class Comparison(FrozenModel):
    """A paired test of two `models`. `questions` and `groups` are counts.

    `difference` is the first model's accuracy minus the second's, and `verdict` is `better`, `worse` or `can't tell`
    for the first. It applies to these two sets of weights, and does not account for variance across seeds.
    """

    models: tuple[str, str]
    questions: int
    groups: int
    accuracy: tuple[float, float]
    difference: Interval
    p: float
    verdict: str
    disagreements: list[Disagreement]
    notes: list[str]


def compare(
    workspace: Workspace, first: str, second: str, directory: Path, types: Types = "given", split: Split = "test"
) -> Comparison:
    """Compare the models `first` and `second` on `split` of the dataset in `directory`.

    Groups that either model was trained on are excluded.
    """
    dataset = workspace.settings.apply_to(read_question_dataset(directory))
    first_model = SavedModel(workspace, workspace.registry.find(first))
    second_model = SavedModel(workspace, workspace.registry.find(second))
    # Two models of the same fold are compared on that fold's test split, which neither used even as dev.
    is_same_fold = first_model.bundle.split == second_model.bundle.split and workspace.settings.split.fold is None
    dataset = assign_splits(dataset, first_model.bundle.split if is_same_fold else workspace.settings.split)
    questions = select_unseen_questions([first_model.directory, second_model.directory], dataset, split)
    if not questions:
        raise InputError(f"has no labelled {split} question that neither model was trained or selected on", directory)

    clip_names = {question.clip for question in questions}
    scorers = [model.create_scorer(directory, dataset, clip_names) for model in (first_model, second_model)]
    first_scores, second_scores = (scorer.predict_options(questions, types) for scorer in scorers)
    first_accuracies = np.array([score_prediction(first_scores[q.id], q.answer) for q in questions])
    second_accuracies = np.array([score_prediction(second_scores[q.id], q.answer) for q in questions])
    groups = [dataset.clips[question.clip].group for question in questions]
    test = run_paired_test((first_accuracies - second_accuracies)[None], groups)

    notes = list(dict.fromkeys([*scorers[0].notes, *scorers[1].notes, *scorers[0].warnings, *scorers[1].warnings]))
    excluded_count = len(dataset.labelled(split)) - len(questions)
    if excluded_count:
        notes.append(f"Excluded {excluded_count} {split} questions of groups that a model was trained or selected on.")
    return Comparison(
        models=(first_model.name, second_model.name),
        questions=len(questions),
        groups=len(set(groups)),
        accuracy=(first_accuracies.mean(), second_accuracies.mean()),
        difference=test.interval,
        p=test.p,
        verdict={"helps": "better", "hurts": "worse"}.get(test.verdict, test.verdict),
        disagreements=_find_disagreements(questions, first_scores, second_scores),
        notes=notes,
    )


def _find_disagreements(questions: Sequence[Question], first: Scores, second: Scores) -> list[Disagreement]:
    """Find the `questions` whose most probable option differs between the scores `first` and `second`."""
    disagreements = []
    for question in questions:
        first_choice = select_answer(first[question.id])
        second_choice = select_answer(second[question.id])
        if first_choice != second_choice:
            disagreement = Disagreement(
                id=question.id,
                clip=question.clip,
                person=question.person,
                options=question.options,
                answer=question.answer,
                chosen=(first_choice, second_choice),
                probabilities=(first[question.id], second[question.id]),
            )
            disagreements.append(disagreement)
    return disagreements
