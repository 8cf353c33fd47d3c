"""Generate an imported show's questions, and warn if there are too few."""

from collections import Counter
from pathlib import Path

from phmr.core.errors import InputError
from phmr.corpus.records import SPLITS, Dataset
from phmr.importers.questions.generation import Ask, generate_questions
from phmr.importers.show.cast import warn_unmentioned_characters
from phmr.importers.show.scripts import ScriptAlignmentResult

# With fewer test questions, the confidence interval half-width of an accuracy is ten percentage points or more.
_MIN_TEST_QUESTIONS = 100
_REQUIREMENTS = {
    "behaviors": "4 dissimilar, length-matched behaviors in one episode, outside each other's context windows",
    "lines": "4 speakers with length-matched lines in one episode",
}


def add_questions(
    dataset: Dataset, ask: Ask | None, alignment: ScriptAlignmentResult, notes: Path | None, warnings: list[str]
) -> Counter[str]:
    """Add questions to `dataset`, and return the skipped counts by reason. `ask` defaults to behaviors, if any."""
    clips = dataset.clips.values()
    character_warnings = warn_unmentioned_characters(dataset)
    question_kind = ask or ("behaviors" if any(clip.behaviors for clip in clips) else "none")
    skipped = generate_questions(dataset, question_kind, alignment.people, alignment.genders)
    empty_splits = [split for split in SPLITS if not dataset.labelled(split)]
    if question_kind == "behaviors" and notes and not alignment.summaries and empty_splits:
        reasons = "; ".join(f"{reason}: {count}" for reason, count in skipped.items())
        message = (
            f"the {empty_splits[0]} split has no questions; each split needs 4 dissimilar notes, in different episodes "
            f"or more than --context ({dataset.settings.context:g} s) apart ({reasons})"
        )
        raise InputError(". ".join([message, *character_warnings]), notes)

    if len({clip.group for clip in clips}) < len(SPLITS):
        warnings.append("Training needs three episodes, for train, dev and test. A saved model can be used on fewer.")
    elif question_kind != "none" and empty_splits:
        split_names = " and ".join(empty_splits)
        warnings.append(f"The {split_names} episodes have no questions. A split needs {_REQUIREMENTS[question_kind]}.")
    elif question_kind != "none" and alignment.summaries:
        test_count = len(dataset.labelled("test"))
        if test_count < _MIN_TEST_QUESTIONS:
            warnings.append(
                f"Only {test_count} questions are in the test split. `phmr study --folds 5` tests on all questions."
            )
    has_speakers = any(line.speaker for clip in clips for line in clip.dialogue)
    if not ask and question_kind == "none":
        hint = " Use --ask lines to generate them from the dialogue." if has_speakers else ""
        warnings.append(f"No behaviors were found, so there are no questions.{hint}")
    if not has_speakers:
        warnings.append(
            "The subtitles name no speakers, so personality types cannot be predicted, and a scene's cast is limited "
            "to the characters that it names."
        )
    warnings += character_warnings
    return skipped
