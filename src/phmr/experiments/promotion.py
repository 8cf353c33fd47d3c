"""Decides whether a newly trained model replaces its dataset's champion. The test split is never used."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from phmr.core.hashing import hash_values
from phmr.core.text import format_count
from phmr.corpus.records import Dataset, Question
from phmr.corpus.traits import TraitScheme, fit_trait_scheme
from phmr.evaluation.metrics import compute_accuracy, score_prediction
from phmr.evaluation.statistics import exceeds_margin, run_paired_test
from phmr.experiments.bundle import DEV_SCORES_FILE, DEV_SPEAKERS_FILE, load_bundle
from phmr.experiments.bundled_plugins import PluginNotAllowedError
from phmr.experiments.champions import find_champion, get_history
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.provenance import select_unseen_questions
from phmr.experiments.results import Scores, SpeakerPrediction
from phmr.experiments.settings import RetrainSettings
from phmr.features.runtime import Runtime
from phmr.store.registry import Decision, Registry


def needs_decision(registry: Registry, dataset: Dataset, challenger: str, settings: RetrainSettings) -> bool:
    """Return False if `challenger` is the champion, or if the last decision was about the same model and margin.

    So a model that was rolled back is not promoted again until the data or the settings change.
    """
    previous_bases = [decision.basis for decision in get_history(registry, dataset) if decision.basis]
    is_decided = previous_bases[-1:] == [hash_values(challenger, settings.margin)]
    return not is_decided and challenger != find_champion(registry, dataset)


def challenge_champion(
    runtime: Runtime, dataset_directory: Path, plan: ExperimentPlan, challenger: str
) -> Decision | None:
    """Decide whether to promote `challenger`, the model of `plan`, and record the decision.

    Return None unless it `needs_decision`.
    """
    dataset = plan.folds[0].load_dataset(runtime)
    margin = plan.settings.retrain.margin
    registry = runtime.registry
    with runtime.results.lock("registry"):
        if not needs_decision(registry, dataset, challenger, plan.settings.retrain):
            return None
        champion = find_champion(registry, dataset)
        disqualification = _find_disqualification(runtime, plan)
        if disqualification:
            decision = Decision(action="reject", model=challenger, reason=disqualification)
        elif not champion:
            decision = Decision(action="promote", model=challenger, reason="the first model")
        elif not dataset.questions:
            decision = _compare_predictors(runtime, dataset, challenger, champion, margin)
        elif not load_bundle(registry.find(champion))[0].accuracy:
            decision = Decision(action="promote", model=challenger, reason="the first model that answers questions")
        else:
            decision = _compare_reasoners(runtime, dataset_directory, dataset, challenger, champion, margin)
        registry.record(decision.replace(basis=hash_values(challenger, margin)))
    return decision


def _find_disqualification(runtime: Runtime, plan: ExperimentPlan) -> str | None:
    """Return why the model of `plan` cannot be a champion regardless of any comparison: a leak, or chance accuracy."""
    dataset = plan.folds[0].load_dataset(runtime)
    leak_kinds = plan.audit.load_result(runtime).leaks[0].list_kinds(dataset, "dev")
    if leak_kinds:
        affected = format_count(len(leak_kinds), "dev question" if dataset.questions else "dev group")
        return f"leaks affect {affected} ({', '.join(sorted(set(leak_kinds)))}); `phmr check` lists them"

    reasoner_job = plan.get_reasoner_job()
    if reasoner_job:
        result = reasoner_job.load_result(runtime)
        questions = dataset.labelled("dev")
        score = f"{compute_accuracy(result.dev[0], questions):.1%} on {format_count(len(questions), 'dev question')}"
        return None if result.learned else f"{score} is not significantly above chance"

    predictor_job = plan.get_main_predictor_job()
    assert predictor_job
    result = predictor_job.load_result(runtime)
    model_errors, baseline_errors = result.replace(test=[result.dev]).compute_errors()
    gain = run_paired_test(baseline_errors - model_errors, [speaker.group for speaker in result.dev]).interval
    errors = f"{model_errors.mean():.1%} on {format_count(len(result.dev), 'dev speaker')}"
    baseline = f"{baseline_errors.mean():.1%} by chance"
    return None if gain.low > 0 else f"an error of {errors} is not significantly below {baseline}"


def _predict_dev_scores(
    runtime: Runtime, model_directory: Path, dataset_directory: Path, dataset: Dataset, questions: list[Question]
) -> Scores:
    """Predict `questions` with a saved model.

    A model whose plugin has been edited cannot be run. Its stored dev scores are used instead, and may lack questions.
    So are those of a model that uses a server, which may be gone, or may not be the one that the user named.
    """
    from phmr.experiments.saved_model import SavedModel

    if not load_bundle(model_directory)[0].model.uses_server:
        with suppress(PluginNotAllowedError):
            model = SavedModel(runtime, model_directory)
            scorer = model.create_scorer(dataset_directory, dataset, {question.clip for question in questions})
            return scorer.predict_options(questions)
    stored_scores = json.loads((model_directory / DEV_SCORES_FILE).read_bytes())
    hashes = {question.id: hash_values(question) for question in questions}
    return {question_id: stored_scores[key] for question_id, key in hashes.items() if key in stored_scores}


def _compare_reasoners(
    runtime: Runtime, dataset_directory: Path, dataset: Dataset, challenger: str, champion: str, margin: float
) -> Decision:
    """Compare `challenger` and `champion` on the dev questions that neither was fitted on."""
    model_directories = [runtime.registry.find(ref) for ref in (challenger, champion)]
    questions = select_unseen_questions(model_directories, dataset, "dev")
    if not questions:
        reason = f"the champion {champion} trained on every dev question, so the two can't be compared"
        return Decision(action="reject", model=challenger, reason=reason)
    challenger_scores, champion_scores = (
        _predict_dev_scores(runtime, directory, dataset_directory, dataset, questions)
        for directory in model_directories
    )
    shared_ids = challenger_scores.keys() & champion_scores.keys()
    questions = [question for question in questions if question.id in shared_ids]
    if not questions:
        reason = f"the champion {champion} has other code and knew other dev questions, so the two can't be compared"
        return Decision(action="reject", model=challenger, reason=reason)
    return _make_decision(
        challenger_accuracies=np.array([score_prediction(challenger_scores[q.id], q.answer) for q in questions]),
        champion_accuracies=np.array([score_prediction(champion_scores[q.id], q.answer) for q in questions]),
        groups=[dataset.clips[question.clip].group for question in questions],
        example_noun="questions",
        challenger=challenger,
        champion=champion,
        margin=margin,
    )


def _compare_predictors(runtime: Runtime, dataset: Dataset, challenger: str, champion: str, margin: float) -> Decision:
    """Compare the stored dev predictions of `challenger` and `champion`, against the current labels of `dataset`."""
    scheme = fit_trait_scheme(dataset)
    challenger_accuracies = _score_dev_speakers(runtime.registry.find(challenger), dataset, scheme)
    champion_accuracies = _score_dev_speakers(runtime.registry.find(champion), dataset, scheme)
    shared_keys = sorted(challenger_accuracies.keys() & champion_accuracies.keys())
    if not shared_keys:
        reason = f"the champion {champion} has answers for none of the dev speakers, so the two can't be compared"
        return Decision(action="reject", model=challenger, reason=reason)
    return _make_decision(
        challenger_accuracies=np.array([challenger_accuracies[key] for key in shared_keys]),
        champion_accuracies=np.array([champion_accuracies[key] for key in shared_keys]),
        groups=[group for group, _ in shared_keys],
        example_noun="speakers",
        challenger=challenger,
        champion=champion,
        margin=margin,
    )


def _score_dev_speakers(model_directory: Path, dataset: Dataset, scheme: TraitScheme) -> dict[tuple[str, str], float]:
    """Score a model's stored dev predictions as 1 minus the error of `scheme`, by (group, speaker name)."""
    path = model_directory / DEV_SPEAKERS_FILE
    if not path.exists():
        return {}
    labels = dataset.types()
    probabilities_by_speaker = defaultdict[tuple[str, str], list[list[float]]](list)
    for prediction in map(SpeakerPrediction.model_validate, json.loads(path.read_bytes())):
        if prediction.name in labels and len(prediction.types) == len(scheme.types):
            probabilities_by_speaker[prediction.group, prediction.name].append(prediction.types)
    accuracies = {}
    for (group, name), probabilities in probabilities_by_speaker.items():
        predicted_traits = scheme.to_expected_traits(np.mean(probabilities, 0))
        gold_traits = np.array(scheme.encode(labels[name]))
        accuracies[group, name] = 1 - float(scheme.compute_error(predicted_traits, gold_traits))
    return accuracies


def _make_decision(
    *,
    challenger_accuracies: np.ndarray,
    champion_accuracies: np.ndarray,
    groups: list[str],
    example_noun: str,
    challenger: str,
    champion: str,
    margin: float,
) -> Decision:
    """Promote `challenger` if the whole confidence interval of its gain reaches `margin`, and otherwise reject it.

    Both accuracy arrays and `groups` have one entry per dev example.
    """
    interval = run_paired_test((challenger_accuracies - champion_accuracies)[None], groups).interval
    reason = (
        f"{challenger_accuracies.mean():.1%} against {champion_accuracies.mean():.1%} for the champion {champion} "
        f"on {len(groups)} dev {example_noun} "
        f"from {format_count(len(set(groups)), 'group')}: {100 * interval.mean:+.1f} points "
        f"(95% interval {100 * interval.low:+.1f} to {100 * interval.high:+.1f}), "
        f"where the whole interval must reach {100 * margin:+.1f}"
    )
    action = "promote" if exceeds_margin(interval, margin) else "reject"
    return Decision(
        action=action, model=challenger, reason=reason, difference=(interval.mean, interval.low, interval.high)
    )
