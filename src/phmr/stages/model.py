"""The Python interface of a saved model: inference on one ad hoc question, or on a dataset."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

from phmr.core import limits
from phmr.core.errors import InputError, WorkError
from phmr.core.plugins import get_short_name
from phmr.corpus.casts import select_cast
from phmr.corpus.fingerprint import HashedDataset
from phmr.corpus.formats.dataset_reader import read_question_dataset, read_valid_dataset
from phmr.corpus.modalities import TEXT_FIELDS, format_modalities
from phmr.corpus.names import NameMatcher
from phmr.corpus.problems import format_examples
from phmr.corpus.records import NOMINAL_SECONDS, Character, Clip, Dataset, Line, Personality, Question, Split
from phmr.corpus.settings import SplitSettings
from phmr.evaluation.metrics import select_answer
from phmr.experiments.champions import find_model
from phmr.experiments.provenance import Provenance, assign_model_splits, select_split_questions
from phmr.experiments.saved_model import SavedModel, Scorer, Types
from phmr.stages.ask_arguments import ContextLine, parse_context, parse_options, parse_person, parse_traits
from phmr.stages.settings import Overrides, PathInput
from phmr.stages.workspace import Workspace

# The name of the clip, and the id of the question, that `Model.ask` builds.
_AD_HOC_ID = "asked"

# A type such as "INTJ", or scores: by trait name, or in the order of the scheme's axes.
TraitsInput = str | Mapping[str, float] | Sequence[float]
# A string, a (speaker, text) pair, a row with those keys, or a dataset's `Line`.
LineInput = str | tuple[str | None, str] | Mapping[str, Any] | Line


@dataclass(frozen=True)
class Prediction:
    """A model's probability for each option, with `notes` on missing or ignored inputs."""

    options: tuple[str, ...]
    probabilities: list[float]
    notes: list[str]

    @property
    def answer(self) -> int:
        """The index of the most probable option. It raises `WorkError` if a server gave no valid answer."""
        answer = select_answer(self.probabilities)
        if answer is None:
            raise WorkError("the server's replies name no option, so all `probabilities` are 0")
        return answer


class Model:
    """A saved model. `bundle` holds its settings and metrics, and `characters` the cast of its training dataset."""

    def __init__(self, saved_model: SavedModel, provenance: Provenance) -> None:
        self.name = saved_model.name
        self.bundle = saved_model.bundle
        self.characters = saved_model.vocabulary.characters
        self._saved_model = saved_model
        self._provenance = provenance
        # Ad hoc texts are unlikely to recur, so `ask` does not cache their features.
        self._uncached_model = copy.copy(saved_model)
        self._uncached_model.runtime = saved_model.runtime.replace(skip_text_cache=True)

    def __repr__(self) -> str:
        reasoner = get_short_name(self.bundle.model.reasoner)
        return f"<model {self.name}: {reasoner}, {format_modalities(self.bundle.view.modalities)}>"

    def ask(
        self,
        options: Iterable[str | Line],
        *,
        person: str | Character | None = None,
        before: LineInput | Iterable[LineInput] | None = (),
        after: LineInput | Iterable[LineInput] | None = (),
        traits: TraitsInput | None = None,
        show: str | None = None,
    ) -> Prediction:
        """Predict which of `options` describes what `person` does between the lines `before` and `after`.

        A line such as "Bo: Who waves?" is dialogue, and any other line is a behavior. `traits` is a type or scores,
        and overrides the model's label for `person`. `show` is required if several shows have a character of that name.
        """
        try:
            option_texts = parse_options(options)
            personality = parse_traits(traits, self._saved_model.vocabulary.scheme)
            person, show = parse_person(person, show)
            show = show or self._infer_show(person)
            names = NameMatcher(select_cast(show, self.characters), self._saved_model.vocabulary.literal_names)
            cast = self._build_cast(person and (names.match_exact(person) or person), show, personality)
            past = parse_context(before, "before", names)
            future = parse_context(after, "after", names)
            clip, start = self._build_clip(past, future, names, show)
        except ValueError as error:
            raise InputError(str(error)) from None

        if self.bundle.view.anonymize or self._saved_model.runtime.settings.anonymize:
            # Only the names of listed characters and of speakers are replaced.
            cast_names = {character.name for character in cast}
            cast += [character for character in select_cast(show, self.characters) if character.name not in cast_names]
        question = Question(_AD_HOC_ID, _AD_HOC_ID, start, start + NOMINAL_SECONDS, option_texts, person=person)
        settings = self.bundle.dataset.replace(context=limits.SECONDS)
        scorer = Scorer(self._uncached_model, Dataset(settings, [question], cast, {_AD_HOC_ID: clip}), {})

        notes = [f"The model also uses {modality}, and was given none." for modality in self.bundle.recipes]
        for modality, field_name in TEXT_FIELDS.items():
            if getattr(clip, field_name) and modality not in self.bundle.view.modalities:
                notes.append(f"The model doesn't use {modality}, so those lines were ignored.")
        if person and not names.match_exact(person) and personality is None:
            notes.append(f"The model doesn't know {person}; pass `traits` to condition on their personality.")
        if future and settings.forecast:
            notes.append("The model was trained with forecast=true, so `after` was ignored.")
        probabilities = scorer.predict_options([question])[question.id]
        return Prediction(option_texts, probabilities, [*notes, *scorer.warnings])

    def predict(self, dataset: PathInput, types: Types = "given", split: Split | None = None) -> dict[str, list[float]]:
        """Predict option probabilities, by question id, for the directory `dataset` or for one `split` of it.

        A group that the model was fitted on counts as `train`, whatever split the dataset now assigns to it.
        """
        if not isinstance(dataset, str | PathLike):
            raise InputError(f"`dataset` must be the path of a dataset directory, not {type(dataset).__name__}")
        if not isinstance(types, str) or types not in get_args(Types):
            raise InputError(f"`types` must be {' or '.join(map(repr, get_args(Types)))}, not {types!r}")
        directory = Path(dataset)
        records = read_question_dataset(directory)
        clip_splits = assign_model_splits(self._provenance, HashedDataset(records), SplitSettings())
        questions = select_split_questions(records, clip_splits, split, directory)
        scorer = self._saved_model.create_scorer(directory, records, {question.clip for question in questions})
        return scorer.predict_options(questions, types)

    def _infer_show(self, person: str | None) -> str | None:
        """Infer the show from the name `person`. Raise `ValueError` if several shows have such a character."""
        shows = set[str]()
        for character in self.characters:
            if character.show and NameMatcher([character]).match_exact(person):
                shows.add(character.show)
        if len(shows) > 1:
            raise ValueError(f"there is a {person} in each of {format_examples(sorted(shows))}; give `show`")
        return next(iter(shows), None)

    def _build_cast(self, person: str | None, show: str | None, traits: Personality | None) -> list[Character]:
        """Build a cast that holds only `person`, who may be an unseen character, with `traits` if given."""
        if not person:
            if traits is not None:
                raise ValueError("`traits` need a `person`")
            return []
        matches = (known for known in self.characters if known.name == person and known.show in (None, show))
        character = next(matches, Character(person))
        if traits is None:
            return [character]
        return [replace(character, **{self._saved_model.vocabulary.scheme.name: traits})]

    def _build_clip(
        self, past: list[ContextLine], future: list[ContextLine], names: NameMatcher, show: str | None
    ) -> tuple[Clip, float]:
        """Build a clip with the masked span and its margins between `past` and `future`.

        Return the clip and the start of the masked span, in seconds.
        """
        margin = math.ceil(max(map(self.bundle.dataset.get_margin, TEXT_FIELDS)))
        clip = Clip(_AD_HOC_ID, _AD_HOC_ID, show=show)
        for index, line in enumerate([*past, *future]):
            start = index * NOMINAL_SECONDS
            if index >= len(past):
                start += NOMINAL_SECONDS + 2 * margin
            if line.speaker:
                speaker = names.match_exact(line.speaker) or line.speaker
                clip.dialogue.append(Line(start, start + NOMINAL_SECONDS, line.text, speaker))
            else:
                clip.behaviors.append(Line(start, start + NOMINAL_SECONDS, line.text))
        return clip, len(past) * NOMINAL_SECONDS + margin


def load_model(
    model: PathInput | None = None,
    *,
    dataset: PathInput | None = None,
    workspace: PathInput = ".phmr",
    preset: str = "paper",
    config: PathInput | None = None,
    overrides: Overrides = (),
) -> Model:
    """Load `model` by its name or directory. By default, load the champion or else the latest model of `dataset`.

    `dataset` may be omitted if all models in `workspace` were trained on the same dataset.
    """
    runtime = Workspace.open(workspace, preset, config, overrides)
    hashed_dataset = HashedDataset(read_valid_dataset(Path(dataset)).dataset) if dataset and not model else None
    provenance = find_model(runtime.registry, fspath(model) if model else None, hashed_dataset)
    if hashed_dataset and not provenance.has_same_dataset(hashed_dataset):
        message = f"no model was trained on this dataset; model {provenance.directory.name} was trained on another"
        raise InputError(message, str(dataset))
    return Model(SavedModel(runtime, provenance.directory), provenance)
