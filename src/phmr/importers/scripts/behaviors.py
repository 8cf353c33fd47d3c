"""Extract behaviors from a script: the sentences of stage directions whose subject is a character."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from phmr.corpus.names import NameMatcher
from phmr.importers.questions.genders import Gender, get_pronoun_gender
from phmr.importers.scripts.elements import Direction, Heading, Script, Speech

_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b(?i:mr|ms|dr|st|lt|jr|sr)\.)(?<!\b(?i:mrs|sgt|col|gen)\.)(?<!\b(?i:capt|prof)\.)"
    r"(?:(?<=[.!?])|(?<=[.!?][\"”)]))\s+(?![a-z])|(?<=[。！？])"
)
_LEADING_ADVERBS = re.compile(
    r"[\s.\-–—…]*(?:(?:and|but|then|now|just then|meanwhile|later|[a-z]+ly),? )*", re.IGNORECASE
)
_PRONOUN = re.compile(r"(?:he|she)\b", re.IGNORECASE)
# Text allowed between a subject and its verb: a parenthetical, an appositive, and adverbs.
_SUBJECT_MODIFIERS = (
    r"(?: \([^()]*\))?(?:,[^.]{1,80}?,)?(?: (?:[a-z]+ly|just|still|then|now|also|never|almost|even|too))*"
)
_AUXILIARY = r"is|was|has|had|can|can't|cannot|could|couldn't|will|won't|would|doesn't|isn't|hasn't|didn't|did|must"
_PAST_TENSE = r"[a-z]{2,}[^e\W]ed|took|went|came|ran|sat|saw|stood|gave|got|left|put|made|threw|fell|held"
_PRESENT_TENSE = r"[a-z]{2,}(?<![su'])(?<!\bhi)(?<!\bthi)(?<!\bye)(?<!\bit)s"
_VERB = re.compile(
    rf"{_SUBJECT_MODIFIERS} (?:{_PRESENT_TENSE}|{_AUXILIARY}|{_PAST_TENSE})(?![\w-])"
    r"|['’]s (?:\w+ing|about|not|still|on|in|at|got|been)\b"
)
_COMPOUND_SUBJECT = re.compile(r"(?:, [A-Z][\w.]*)*,? (?:and|&) (?:the )?[\w.]+(?: [A-Z]\w+)? (?:all |both )?[a-z]{2,}")
# The patterns above match only English verbs, so a continuation in non-ASCII letters is assumed to be a predicate.
_NON_ASCII_PREDICATE = re.compile(r"(?=.{4}).{0,2}[^\W\x00-\x7f]")
_ASIDE_VERB = re.compile(rf"(?:[a-z]+ly )?(?:(?P<present>{_PRESENT_TENSE})|[a-z]*[aeiouy][a-z]*ing)(?![\w'’-])")
# Words that start a parenthetical and match `_ASIDE_VERB`, but describe no action.
_NON_VERBS = frozenset(
    """
    continues continuing eyes tears thanks words lips arms teeth always perhaps towards sometimes besides afterwards
    during something nothing everything anything morning evening regarding meaning referring including following
    overlapping subtitles subtitled pauses pausing
    """.split()
)
_OTHER_PERSON = re.compile(
    r"\b(?:man|woman|girl|boy|guy|lady|kid|child|baby|someone|person|mother|father|mom|dad|wife|husband|son|daughter"
    r"|him|[A-Z]{3,})\b"
)
# A sentence may continue into the next shot: "looks up as --".
_TRAILING_CONJUNCTION = re.compile(r",? (?:as|and|but|when|until)$")
# Or into the next heading, which names the location: "walks into the".
_TRUNCATED_PHRASE = re.compile(r" (?:the|an?|into|onto|towards?|of|to)$")
_FINAL_PUNCTUATION = re.compile(r"[.!?…。！？][\"”)]?$")
# Longer sentences are mostly set descriptions or parsing errors.
_MAX_SENTENCE_WORDS = 60


@dataclass(frozen=True, slots=True)
class Sentence:
    """A sentence of a stage direction: the name `subject` or a `pronoun`, followed by `predicate`.

    Attributes:
        element_index: The index of the direction in `Script.elements`.
        mentioned: The people named in the sentence.
        previous: The preceding sentence, unless a speech or a heading intervenes.
        present: The people who have appeared in the scene so far.
        speaker: The speaker whose parenthetical this is, if there is no `previous` sentence.
    """

    element_index: int
    subject: str | None
    pronoun: str | None
    predicate: str
    mentioned: frozenset[str]
    previous: Sentence | None
    present: frozenset[str]
    speaker: str | None = None


def extract_sentences(script: Script, names: NameMatcher) -> list[Sentence]:
    """Extract the sentences that describe a person's action. `names` must match every speaker in `script`."""
    sentences: list[Sentence] = []
    present = frozenset[str]()
    previous: Sentence | None = None
    for element_index, element in enumerate(script.elements):
        if isinstance(element, Heading):
            present = frozenset[str]()
            previous = None
            continue
        speaker = names.match_exact(element.speaker)
        if speaker:
            present |= {speaker}
        if isinstance(element, Speech):
            previous = None
            continue
        for text in _SENTENCE_END.split(_normalize_case(element)):
            mentioned = frozenset(names.find_all(text))
            present |= mentioned
            subject, pronoun, predicate = _split_subject(text, names, speaker)
            if not (subject or pronoun) or predicate.count(" ") >= _MAX_SENTENCE_WORDS:
                previous = None
                continue
            aside_speaker = None if previous else speaker
            previous = Sentence(element_index, subject, pronoun, predicate, mentioned, previous, present, aside_speaker)
            sentences.append(previous)
    return sentences


def collect_gender_evidence(sentences: list[Sentence]) -> Iterator[tuple[str, str]]:
    """Yield (person, text) pairs in which the pronouns of the text probably refer to the person."""
    for sentence in sentences:
        previous = sentence.previous
        if sentence.subject and sentence.mentioned <= {sentence.subject}:
            yield sentence.subject, sentence.predicate
        elif sentence.pronoun and previous and previous.subject and previous.mentioned <= {previous.subject}:
            yield previous.subject, sentence.pronoun
        elif sentence.pronoun and sentence.speaker:
            yield sentence.speaker, sentence.pronoun


def extract_behaviors(
    sentences: list[Sentence], names: NameMatcher, genders: Mapping[str, Gender]
) -> dict[int, list[str]]:
    """Map each direction's element index to its behaviors, which start with their subject and use canonical names."""
    behaviors: dict[int, list[str]] = {}
    spellings = {name: name for sentence in sentences for name in sentence.mentioned}
    subject = None
    for sentence in sentences:
        subject = sentence.subject or _resolve_pronoun(sentence, subject, genders)
        if not subject:
            continue
        predicate = names.replace(sentence.predicate, spellings) if sentence.mentioned else sentence.predicate
        predicate = re.sub(r"(?<=[a-z]['’])S\b", "s", predicate)  # "Ann'S" becomes "Ann's".
        predicate = _TRAILING_CONJUNCTION.sub("", predicate.rstrip(" ,;:-–—"))
        if _TRUNCATED_PHRASE.search(predicate):
            continue
        period = "" if _FINAL_PUNCTUATION.search(predicate) else "."
        behaviors.setdefault(sentence.element_index, []).append(f"{subject}{predicate}{period}")
    return behaviors


def _normalize_case(direction: Direction) -> str:
    """Lowercase an uppercase parenthetical, since some scripts type all of them that way."""
    return direction.text.lower() if direction.speaker and direction.text.isupper() else direction.text


def _split_subject(text: str, names: NameMatcher, speaker: str | None) -> tuple[str | None, str | None, str]:
    """Split `text` into (name, pronoun, predicate). A parenthetical that starts with a verb is about `speaker`."""
    adverbs = _LEADING_ADVERBS.match(text)
    for start in dict.fromkeys([0, adverbs.end() if adverbs else 0]):
        name_match = names.match_prefix(text, start)
        if name_match:
            predicate = text[name_match[1] :]
            has_verb = any(pattern.match(predicate) for pattern in (_VERB, _COMPOUND_SUBJECT, _NON_ASCII_PREDICATE))
            return name_match[0] if has_verb else None, None, predicate
        pronoun = _PRONOUN.match(text, start)
        if pronoun and _VERB.match(text, pronoun.end()):
            return None, pronoun[0], text[pronoun.end() :]
    text = text[:1].lower() + text[1:]
    verb = _ASIDE_VERB.match(text) if speaker else None
    if verb and verb[0].rpartition(" ")[2] not in _NON_VERBS:
        return speaker, None, f" {text}" if verb["present"] else f" is {text}"
    return None, None, text


def _resolve_pronoun(sentence: Sentence, previous_subject: str | None, genders: Mapping[str, Gender]) -> str | None:
    """Return the antecedent of `sentence.pronoun`, or None if it is ambiguous."""
    gender = get_pronoun_gender(sentence.pronoun or "")

    def find_unique_antecedent(people: frozenset[str]) -> str | None:
        compatible = [name for name in people - sentence.mentioned if genders.get(name, gender) == gender]
        return compatible[0] if len(compatible) == 1 and compatible[0] in genders else None

    previous = sentence.previous
    if previous_subject and previous:
        other_people = {match[0].title() for match in _OTHER_PERSON.finditer(previous.predicate)} - previous.mentioned
        if gender == "she":
            other_people.discard("Him")
        antecedent = find_unique_antecedent(previous.mentioned | {previous_subject})
        return antecedent if antecedent == previous_subject and not other_people else None
    speaker = sentence.speaker
    if speaker and find_unique_antecedent(frozenset([speaker])) and find_unique_antecedent(sentence.present):
        return speaker
    return None
