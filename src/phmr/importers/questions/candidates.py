"""Question candidates: behaviors and speaker turns, as templates in which other names can be substituted."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from phmr.core.hashing import hash_to_int
from phmr.corpus.hiding import SceneFinder
from phmr.corpus.names import NameMatcher, is_sentence_start
from phmr.corpus.records import Clip, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.speaker_documents import merge_turns
from phmr.corpus.words import FUNCTION_WORDS, compute_stem_overlap, extract_stems, join_padded_words, split_words
from phmr.importers.questions.genders import Gender, has_pronoun, swap_pronoun_gender

# Two texts that share more than this fraction of their stems may describe the same event.
MAX_STEM_OVERLAP = 0.5
# Shorter turns are not specific to a speaker, and longer ones are monologues.
_TURN_WORD_COUNTS = range(4, 41)
# A template marks each name with the person's index between NUL characters. Index 0 is the subject or speaker.
_NAME_SLOT = re.compile(r"\0(\d+)\0")
_SUBJECT_SLOT = "\x000\0"

Stems = frozenset[str]


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A text that can be the gold answer of `question`, and a distractor for other questions.

    Attributes:
        template: The text with a numbered slot for each of `people`.
        people: The subject or speaker, then the other people named in the text.
        spellings: How the text spells each of `people`.
        visible_stems: The stems of each text in the question's context that could reveal an option.
        near_duplicates: The behaviors that would leak the gold answer.
        genders: The gender of each of `people`, or None if it is unknown.
    """

    question: Question
    clip: Clip
    line: Line
    template: str
    people: tuple[str, ...]
    spellings: tuple[str, ...]
    stems: Stems
    visible_stems: tuple[Stems, ...] = ()
    near_duplicates: tuple[Line, ...] = ()
    is_spoken: bool = False
    has_pronoun: bool = False
    has_proper_noun: bool = False
    genders: tuple[Gender | None, ...] = ()

    @property
    def person(self) -> str:
        """The subject of the behavior, or the speaker of the turn."""
        return self.people[0]

    def with_genders(self, genders: Mapping[str, Gender]) -> Candidate:
        """Return a copy with the gender of each person that `genders` lists."""
        return replace(self, genders=tuple(map(genders.get, self.people)))

    def can_substitute_entities(self, target: Candidate) -> bool:
        """Return whether the pronouns agree with the people of `target`, either unchanged or all swapped."""
        if not self.has_pronoun or self.people == target.people:
            return True
        if None in self.genders or None in target.genders:
            return False
        agreements = {gender == target_gender for gender, target_gender in zip(self.genders, target.genders)}
        return len(agreements) == 1

    def substitute_entities(self, target: Candidate) -> str:
        """Fill the template with the people of `target`, swapping pronouns if the subjects' genders differ."""
        template = self.template
        if self.has_pronoun and self.genders[0] != target.genders[0]:
            template = swap_pronoun_gender(template)
        return _NAME_SLOT.sub(lambda slot: target.spellings[int(slot[1])], template)

    def is_similar(self, stems: Stems) -> bool:
        """Return whether a text with `stems` would reveal this candidate.

        For a turn, the overlap is relative to the turn's length, so a short reply that repeats a word is not similar.
        """
        if self.is_spoken:
            return len(self.stems & stems) > MAX_STEM_OVERLAP * len(self.stems)
        return compute_stem_overlap(self.stems, stems) > MAX_STEM_OVERLAP


class CandidateFinder:
    """A finder of candidates about the people that `names` matches.

    It counts each rejected behavior or turn in `skipped`, by reason. `behavior_noun` is "behavior" or "note" there.
    """

    def __init__(
        self, names: NameMatcher, settings: DatasetSettings, skipped: Counter[str], behavior_noun: str
    ) -> None:
        self._names = names
        self._settings = settings
        self._skipped = skipped
        self._behavior_noun = behavior_noun
        # Each text is in the context of many candidates, so these are cached.
        self._join_words = cache(join_padded_words)
        self._find_mentions = cache(names.find_mentions)
        self._get_stems = cache(self._extract_stems_without_names)

    def find_behaviors(self, clip: Clip, people: set[str]) -> Iterator[Candidate]:
        """Yield a candidate for each usable behavior in `clip` whose subject is in `people`."""
        find_scene = SceneFinder(self._settings)
        for line in dict.fromkeys(clip.behaviors):
            person = self._names.find_subject(line.text)
            if person is None or person not in people:
                self._skipped[f"{self._behavior_noun} that names no listed character"] += 1
                continue
            candidate = self._build_candidate(clip, line, person)
            scene = find_scene(candidate.question, clip)
            if any(self._join_words(line.text) in self._join_words(utterance.text) for utterance in scene.dialogue):
                self._skipped[f"{self._behavior_noun} that a line nearby repeats"] += 1
                continue
            near_duplicates: list[Line] = []
            visible_stems: list[Stems] = []
            for behavior in scene.behaviors:
                stems = self._get_stems(behavior.text)
                if candidate.is_similar(stems):
                    near_duplicates.append(behavior)
                else:
                    visible_stems.append(stems)
            yield replace(
                candidate,
                spellings=candidate.people,
                visible_stems=tuple(visible_stems),
                near_duplicates=tuple(near_duplicates),
                has_pronoun=has_pronoun(candidate.template),
                has_proper_noun=_has_proper_noun(candidate.template),
            )

    def find_turns(self, clip: Clip, people: set[str]) -> Iterator[Candidate]:
        """Yield a candidate for each usable turn in `clip` whose speaker is in `people`.

        The whole turn is masked, even if it spans several subtitles.
        """
        find_scene = SceneFinder(self._settings)
        for line in dict.fromkeys(merge_turns(clip.dialogue)):
            person = self._names.match_exact(line.speaker) or line.speaker or ""
            if person not in people:
                self._skipped["line of no listed character"] += 1
                continue
            if len(split_words(line.text)) not in _TURN_WORD_COUNTS or len(self._get_stems(line.text)) < 2:
                self._skipped["line that is too short or too long"] += 1
                continue
            candidate = replace(self._build_candidate(clip, line, person), is_spoken=True)
            scene = find_scene(candidate.question, clip)
            visible_stems = tuple(self._get_stems(other.text) for other in (*scene.dialogue, *scene.behaviors))
            if _SUBJECT_SLOT in candidate.template or any(map(candidate.is_similar, visible_stems)):
                self._skipped["line that names its speaker, or is echoed nearby"] += 1
                continue
            yield replace(candidate, visible_stems=visible_stems)

    def _build_candidate(self, clip: Clip, line: Line, person: str) -> Candidate:
        question_id = f"{clip.name}-{hash_to_int(line.start, line.end, line.text):016x}"
        template, spellings = self._build_template(line.text, person)
        return Candidate(
            question=Question(question_id, clip.name, line.start, line.end, (), person=person, generated=True),
            clip=clip,
            line=line,
            template=template,
            people=tuple(spellings),
            spellings=tuple(spellings.values()),
            stems=self._get_stems(line.text),
        )

    def _build_template(self, text: str, person: str) -> tuple[str, dict[str, str]]:
        """Return `text` with a slot for each name, and each person's first spelling, starting with `person`."""
        spellings = {person: person}
        pieces: list[str] = []
        offset = 0
        for name, start, end in self._find_mentions(text):
            spellings.setdefault(name, text[start:end])
            slot_index = list(spellings).index(name)
            pieces += [text[offset:start], f"\0{slot_index}\0"]
            offset = end
        return "".join([*pieces, text[offset:]]), spellings

    def _extract_stems_without_names(self, text: str) -> Stems:
        template, _ = self._build_template(text, "")
        return extract_stems(_NAME_SLOT.sub(" ", template))


def _has_proper_noun(template: str) -> bool:
    """Return whether `template` names a location or an unlisted person, which correlates with particular characters."""
    return any(
        word[0].istitle() and not (is_sentence_start(template, word.start()) and word[0].lower() in FUNCTION_WORDS)
        for word in re.finditer(r"\w{2,}", template)
    )
