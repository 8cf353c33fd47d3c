"""Generate four-option questions from a dataset's behaviors or turns, using other candidates as distractors."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal

from phmr.core.hashing import hash_to_int
from phmr.corpus.casts import select_cast
from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.splits import hash_to_split
from phmr.corpus.words import FUNCTION_WORDS, split_words
from phmr.importers.questions.candidates import Candidate, CandidateFinder
from phmr.importers.questions.genders import Gender, infer_genders
from phmr.importers.questions.option_sets import (
    OPTION_COUNT,
    GroupingRule,
    OptionSet,
    add_to_nearest_set,
    build_option_sets,
    get_entity_free_pool,
    get_name_count_pool,
    get_person_pool,
)

Ask = Literal["behaviors", "lines", "none"]

# About a third of the words in English descriptions are English function words, and almost none in other languages.
_MIN_ENGLISH_FUNCTION_WORD_FRACTION = 0.15
_LANGUAGE_SAMPLE_SIZE = 5000
# Only distractors from other people can show that personality helps. So a group skips the remaining, weaker grouping
# rules once it has this many questions.
_SUFFICIENT_QUESTION_COUNT = 40


def generate_questions(
    dataset: Dataset,
    ask: Ask = "behaviors",
    people: Mapping[str, NameMatcher] | None = None,
    genders: Mapping[str, Mapping[str, Gender]] | None = None,
) -> Counter[str]:
    """Add questions to `dataset`, and return the number of skipped behaviors or turns by reason.

    `people` and `genders` have an entry for each group that was parsed from a script. Any other group holds
    hand-written notes, of which as few as possible are skipped.
    """
    people = people or {}
    skipped = Counter[str]()
    behavior_noun = "behavior" if people else "note"
    candidates_by_group = {} if ask == "none" else _find_candidates(dataset, ask, people, skipped, behavior_noun)
    candidates_by_group = _assign_genders(candidates_by_group, genders or {})
    candidates = list(chain.from_iterable(candidates_by_group.values()))
    rules = _select_grouping_rules(ask, candidates)

    options_within = "group"
    option_sets: list[OptionSet] = []
    for group, group_candidates in candidates_by_group.items():
        option_sets += _apply_grouping_rules(group_candidates, rules, use_all=group not in people)
    # Notes that are sparse, or all in one context window, need distractors from other episodes of their split.
    if not people and ask == "behaviors" and not _has_sufficient_coverage(option_sets, candidates_by_group):
        options_within = "split"
        option_sets = _build_sets_within_splits(candidates, rules)

    for option_set in option_sets:
        option_set.sort(key=lambda member: hash_to_int(member.question.id))
        dataset.questions += [_build_question(option_set, index) for index in range(len(option_set))]
    if ask == "behaviors":
        _mask_answer_behaviors(dataset, list(chain.from_iterable(option_sets)))
    dataset.questions.sort(key=lambda question: (question.clip, question.start, question.id))
    if option_sets:
        dataset.settings = dataset.settings.replace(options_within=options_within)
    noun = "line" if ask == "lines" else behavior_noun
    skipped[f"{noun} with no three fitting wrong options"] = len(candidates) - len(dataset.questions)
    return +skipped  # Unary plus drops zero counts.


def _find_candidates(
    dataset: Dataset, ask: Ask, people: Mapping[str, NameMatcher], skipped: Counter[str], behavior_noun: str
) -> dict[str, list[Candidate]]:
    """Find each group's candidates. If fewer than four cast members appear, add the most frequent other people."""
    clips_by_group = defaultdict[str, list[Clip]](list)
    for clip in dataset.clips.values():
        clips_by_group[clip.group].append(clip)
    candidates_by_group: dict[str, list[Candidate]] = {}
    for group, clips in clips_by_group.items():
        cast = select_cast(clips[0].show, dataset.characters)
        names = people.get(group) or NameMatcher(cast)
        finder = CandidateFinder(names, dataset.settings, skipped, behavior_noun)
        if ask == "lines":
            counts = Counter(names.match_exact(line.speaker) for clip in clips for line in clip.dialogue)
            find_in_clip = finder.find_turns
        else:
            counts = Counter(names.find_subject(line.text) for clip in clips for line in clip.behaviors)
            find_in_clip = finder.find_behaviors
        subjects = {character.name for character in cast} & counts.keys()
        other_people = [name for name, _ in counts.most_common() if name and name not in subjects]
        missing_count = max(OPTION_COUNT - len(subjects), 0)
        subjects.update(other_people[:missing_count])
        candidates_by_group[group] = [candidate for clip in clips for candidate in find_in_clip(clip, subjects)]
    return candidates_by_group


def _assign_genders(
    candidates_by_group: Mapping[str, list[Candidate]], genders_by_group: Mapping[str, Mapping[str, Gender]]
) -> dict[str, list[Candidate]]:
    """Set each candidate's genders. For a group missing from `genders_by_group`, infer them from its show's notes."""
    descriptions_by_show = defaultdict[str, list[tuple[str, str]]](list)
    for group, candidates in candidates_by_group.items():
        for candidate in candidates:
            if group not in genders_by_group and get_name_count_pool(candidate) == 1:
                descriptions_by_show[candidate.clip.show or ""].append((candidate.person, candidate.template))
    genders_by_show = {show: infer_genders(descriptions) for show, descriptions in descriptions_by_show.items()}
    updated: dict[str, list[Candidate]] = {}
    for group, candidates in candidates_by_group.items():
        updated[group] = [
            candidate.with_genders(genders_by_group.get(group) or genders_by_show.get(candidate.clip.show or "", {}))
            for candidate in candidates
        ]
    return updated


def _select_grouping_rules(ask: Ask, candidates: Sequence[Candidate]) -> list[GroupingRule]:
    """Return the grouping rules that suit `candidates`, in order of preference."""
    if ask == "lines":
        return [GroupingRule(get_name_count_pool, distinct_people=True)]
    words: list[str] = []
    for candidate in candidates[:_LANGUAGE_SAMPLE_SIZE]:
        words += [word for word in split_words(candidate.template) if not word.isdigit()]
    # In other languages, verbs and adjectives may agree with a person in ways that we cannot detect.
    if sum(word in FUNCTION_WORDS for word in words) < _MIN_ENGLISH_FUNCTION_WORD_FRACTION * len(words):
        return [GroupingRule(get_person_pool), GroupingRule(get_entity_free_pool)]
    return [
        GroupingRule(get_name_count_pool, distinct_people=True),
        GroupingRule(get_name_count_pool),
        GroupingRule(get_person_pool),
    ]


def _apply_grouping_rules(
    candidates: Sequence[Candidate], rules: Sequence[GroupingRule], *, use_all: bool
) -> list[OptionSet]:
    """Build option sets with each rule in turn. With `use_all`, ignore length and add unused candidates to the sets."""
    option_sets: list[OptionSet] = []
    remaining = candidates
    rules = [replace(rule, match_length=not use_all) for rule in rules]
    for rule in rules:
        if use_all or OPTION_COUNT * len(option_sets) < _SUFFICIENT_QUESTION_COUNT:
            new_sets, remaining = build_option_sets(remaining, rule)
            option_sets += new_sets
    if use_all:
        for candidate in remaining:
            add_to_nearest_set(candidate, option_sets, rules)
    return option_sets


def _build_sets_within_splits(candidates: Iterable[Candidate], rules: Sequence[GroupingRule]) -> list[OptionSet]:
    candidates_by_split = defaultdict[str, list[Candidate]](list)
    for candidate in candidates:
        candidates_by_split[_get_split(candidate)].append(candidate)
    option_sets: list[OptionSet] = []
    for split_candidates in candidates_by_split.values():
        option_sets += _apply_grouping_rules(split_candidates, rules, use_all=True)
    return option_sets


def _has_sufficient_coverage(
    option_sets: Sequence[OptionSet], candidates_by_group: Mapping[str, list[Candidate]]
) -> bool:
    """Return whether `option_sets` hold at least half of the candidates, and cover each split that has candidates."""
    groups = candidates_by_group.values()
    covered_splits = {_get_split(option_set[0]) for option_set in option_sets}
    expected_splits = {_get_split(candidates[0]) for candidates in groups if candidates}
    return 2 * sum(map(len, option_sets)) >= sum(map(len, groups)) and covered_splits == expected_splits


def _get_split(candidate: Candidate) -> str:
    return candidate.clip.split or hash_to_split(candidate.clip.group)


def _build_question(option_set: OptionSet, gold_index: int) -> Question:
    """Build the question of `option_set[gold_index]`. Its distractors are the next three members, cyclically."""
    gold = option_set[gold_index]
    members = (option_set * 2)[gold_index : gold_index + OPTION_COUNT]
    members.sort(key=lambda member: hash_to_int(gold.question.id, member.question.id))
    options = tuple(member.substitute_entities(gold) for member in members)
    return replace(gold.question, options=options, answer=members.index(gold))


def _mask_answer_behaviors(dataset: Dataset, candidates: Sequence[Candidate]) -> None:
    """Mask each question's gold behavior and its near duplicates. No distractor has a visible near duplicate either."""
    question_ids = {(candidate.clip.name, candidate.line): candidate.question.id for candidate in candidates}
    hidden_from = defaultdict[tuple[str, Line], set[str]](set)
    for candidate in candidates:
        for duplicate in candidate.near_duplicates:
            hidden_from[candidate.clip.name, duplicate].add(candidate.question.id)
    for clip_name in {candidate.clip.name for candidate in candidates}:
        clip = dataset.clips[clip_name]
        clip.behaviors = [
            replace(
                line,
                question=question_ids.get((clip_name, line)),
                hidden_from=tuple(sorted(hidden_from.get((clip_name, line), ()))),
            )
            for line in clip.behaviors
        ]
