"""The commands that use and manage trained models."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cyclopts import App

from phmr.cli.options import DEFAULTS, CommonOptions
from phmr.cli.output import Output, format_list, format_table
from phmr.core.text import format_count

if TYPE_CHECKING:
    from phmr.experiments.bundle import Bundle
    from phmr.stages.portraits import PersonalityPrediction

# A type that is predicted from fewer words is close to chance.
_MIN_WORD_COUNT = 500

models_app = App(name="models", help="List, compare, check, promote and roll back models.")


def predict_answers(
    dataset: Path,
    *,
    out: Path,
    model: str | None = None,
    types: Literal["given", "predicted"] = "given",
    split: Literal["train", "dev", "test"] | None = None,
    format: Literal["phmr", "vlep"] = "phmr",
    overwrite: bool = False,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Predict the answer to every question, with the settings that the model was trained with.

    Parameters
    ----------
    out
        Output JSON Lines file, with one object per question: id, answer, probabilities, split.
    model
        Model name or directory. Default: the dataset's champion, or else the model of its last run.
    types
        Use the gold personality labels of the character list, or predict them.
    split
        Predict only the questions of this split.
    format
        vlep writes VLEP's submission format instead: example_id and pred_ans.
    overwrite
        Replace the output file if it exists.
    """
    from phmr.stages.predict import predict

    summary = predict(common.open_workspace(), dataset, out, model, types, overwrite, split, format)
    accuracy_rows = [[name, f"{accuracy:.1%}"] for name, accuracy in summary.split_accuracy.items()]
    Output.print_result(
        summary,
        format_list(summary.notes),
        format_table(["Split", "Accuracy"], accuracy_rows),
        f"Model {summary.model} scored {summary.questions:,} questions: {summary.out}",
    )


def _format_personality_prediction(prediction: PersonalityPrediction) -> str:
    from phmr.corpus.records import make_person_key

    if prediction.scores:
        traits = ", ".join(f"{trait} {score:.3g}" for trait, score in prediction.scores.items())
    else:
        traits = ", ".join(
            f"{letter} {min(probability, 0.99):.0%}" for letter, probability in prediction.probabilities.items()
        )
    source = f"from {prediction.words:,} words in {prediction.clips} clips"
    if prediction.trained_clips:
        source += f", {prediction.trained_clips} of them seen in training"
    if prediction.given:
        source += f"; gold label {prediction.given}"
    utterances = []
    for line in prediction.lines:
        prefix = f"{line.letter}: " if line.letter else ""
        suffix = ", seen in training" if line.trained_on else ""
        utterances.append(f"{prefix}{line.text} ({line.clip}, {line.start:g} s{suffix})")
    person_key = make_person_key(prediction.name, prediction.show)
    return f"{person_key}: {prediction.type} ({traits}) {source}\n{format_list(utterances)}"


def predict_personality(
    dataset: Path, *, model: str | None = None, speaker: list[str] | None = None, common: CommonOptions = DEFAULTS
) -> None:
    """Predict each speaker's personality from all their clips. Not for judging real people.

    Parameters
    ----------
    model
        Model name or directory. Default: the dataset's champion, or else the model of its last run.
    speaker
        Predict only this speaker. May be repeated.
    """
    from phmr.stages.portraits import portray

    report = portray(common.open_workspace(), dataset, model, speaker or ())
    min_word_count = 0
    if not speaker:
        min_word_count = min(_MIN_WORD_COUNT, max(prediction.words for prediction in report.speakers) // 10)
    predictions = [
        prediction for prediction in report.speakers if prediction.given or prediction.words >= min_word_count
    ]
    blocks = [_format_personality_prediction(prediction) for prediction in predictions]

    omitted_count = len(report.speakers) - len(predictions)
    if omitted_count:
        blocks.append(
            f"Speakers with fewer than {min_word_count} words are omitted ({omitted_count}). "
            "--speaker and --json show them."
        )
    if any(line.letter for prediction in predictions for line in prediction.lines):
        blocks.append("Each quoted utterance scored highest for the letter before it. It is an example, not evidence.")
    agreement = report.agreement
    if agreement.letters:
        blocks.append(
            f"For unseen characters with gold labels, {agreement.model} of {agreement.letters} dimensions are "
            f"correct. The majority baseline ({report.majority_type}) gets {agreement.majority}."
        )
    test_result = f"Model {report.model} has a test Hamming loss of {report.test_hamming_loss:.0%}."
    if report.test_majority_loss is not None:
        test_result += f" The majority baseline ({report.majority_type}) has {report.test_majority_loss:.0%}."
    Output.print_result(report, *blocks, f"{test_result} {report.caution}")


def _describe_bundle(bundle: Bundle | None) -> list[str]:
    """Return the cells Reasoner, Modalities, Dev, Test and Features. `bundle` is None for a corrupt model."""
    from phmr.core.plugins import get_short_name
    from phmr.corpus.modalities import format_modalities

    if not bundle:
        return ["corrupt", "", "", "", ""]
    reasoner = get_short_name(bundle.model.reasoner) if bundle.accuracy else "none"
    if bundle.started_from:
        reasoner += f", from {bundle.started_from}"
    modalities = format_modalities(bundle.view.modalities)
    if bundle.dataset.forecast:
        modalities += ", past only"
    accuracies = [f"{accuracy:.1%}" for accuracy in bundle.accuracy.values()] or ["", ""]
    recipes = "; ".join(map(str, bundle.recipes.values())) or "none"
    return [reasoner, modalities, *accuracies, recipes]


@models_app.command(name="list")
def list_saved_models(*, common: CommonOptions = DEFAULTS) -> None:
    """List the saved models, oldest first, and the promotion history."""
    from phmr.experiments.bundle import list_models
    from phmr.experiments.champions import list_current_champions

    registry = common.open_workspace().registry
    champions = list_current_champions(registry)
    listings = list_models(registry, champions)
    history = registry.load_history()
    model_rows = [
        [listing.model, "champion" if listing.champion else "", listing.saved, *_describe_bundle(listing.bundle)]
        for listing in listings
    ]
    history_rows = [[decision.time, decision.action, decision.model, decision.reason] for decision in history]
    model_table = format_table(["Model", "", "Saved", "Reasoner", "Modalities", "Dev", "Test", "Features"], model_rows)
    Output.print_result(
        {"champion": registry.get_newest_champion(), "champions": champions, "models": listings, "history": history},
        model_table or "No models yet.",
        format_table(["Time", "Action", "Model", "Reason"], history_rows),
    )


@models_app.command(name="compare")
def compare_models(
    first: str,
    second: str,
    dataset: Path,
    *,
    types: Literal["given", "predicted"] = "given",
    split: Literal["dev", "test"] = "test",
    show: int = 20,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Test the accuracy difference of two models on a dataset, and list the questions on which they disagree.

    Parameters
    ----------
    first
        Model name or directory. A prefix of the name is enough.
    second
        Model to compare it with.
    types
        Use the gold personality labels of the character list, or predict them.
    split
        Split to evaluate on. Use dev for model selection.
    show
        Number of disagreements to print. --json has all of them.
    """
    from phmr.stages.compare import compare

    result = compare(common.open_workspace(), first, second, dataset, types, split)
    first_name, second_name = result.models
    difference = result.difference
    verdict_texts = {"better": f"{first_name} is better", "worse": f"{second_name} is better"}
    headline = (
        f"On {result.questions:,} {split} questions from {format_count(result.groups, 'group')}, "
        f"{first_name} gets {result.accuracy[0]:.1%} and {second_name} {result.accuracy[1]:.1%}.\n"
        f"The difference is {100 * difference.mean:+.1f} points (95% interval {100 * difference.low:+.1f} to "
        f"{100 * difference.high:+.1f}, p = {result.p:.2g}): {verdict_texts.get(result.verdict, result.verdict)}."
    )

    disagreements = result.disagreements
    first_correct_count = sum(question.chosen[0] == question.answer for question in disagreements)
    second_correct_count = sum(question.chosen[1] == question.answer for question in disagreements)
    counts = (
        f"They disagree on {len(disagreements):,}: {first_name} is correct on {first_correct_count:,} of those, "
        f"and {second_name} on {second_correct_count:,}."
    )
    lines = []
    for question in disagreements[:show]:
        lines.append(f"{question.id} ({question.clip})")
        for model_name, option_index in zip(result.models, question.chosen):
            outcome = "correct" if option_index == question.answer else "incorrect"
            chosen_text = "no answer" if option_index is None else question.options[option_index]
            lines.append(f"  {model_name}, {outcome}: {chosen_text}")
        if question.answer not in question.chosen:
            lines.append(f"  gold answer: {question.options[question.answer or 0]}")
    Output.print_result(result, format_list(result.notes), headline, counts, "\n".join(lines))


@models_app.command(name="check")
def check_model_contract(model: str, *, common: CommonOptions = DEFAULTS) -> int:
    """Test a model's padding masks, option order and span masking on a synthetic scene. Exits with 1 on a violation.

    Parameters
    ----------
    model
        Custom reasoner, predictor or backbone, as file.py:Name or package.module:Name, or a registered reasoner.
    """
    from phmr.stages.check_model import check_model

    result = check_model(model, preset=common.preset, config=common.config, overrides=common.overrides)
    ignored_inputs = f" It ignores {', '.join(result.ignores)}." if result.ignores else ""
    outcome = "violates the contract:" if result.breaches else f"satisfies the contract.{ignored_inputs}"
    Output.print_result(result, f"The {result.kind} {model} {outcome}", format_list(result.breaches))
    return 1 if result.breaches else 0


@models_app.command(name="promote")
def promote_model(ref: str, *, common: CommonOptions = DEFAULTS) -> None:
    """Make a model the champion of its dataset. A prefix of its name is enough."""
    from phmr.experiments import champions

    champion = champions.promote_model(common.open_workspace().registry, ref)
    Output.print_result({"champion": champion}, f"The champion is {champion}.")


@models_app.command(name="rollback")
def roll_back_champion(dataset: Path | None = None, *, common: CommonOptions = DEFAULTS) -> None:
    """Restore the previous champion.

    Parameters
    ----------
    dataset
        Dataset whose champion to roll back. Default: the dataset with the most recent promotion.
    """
    from phmr.corpus.formats.dataset_reader import read_valid_dataset
    from phmr.experiments import champions

    parsed_dataset = read_valid_dataset(dataset).dataset if dataset else None
    champion = champions.roll_back_champion(common.open_workspace().registry, parsed_dataset)
    Output.print_result({"champion": champion}, f"The champion is {champion} again.")
