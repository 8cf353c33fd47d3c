"""Group candidates into sets of four, in which each member is a distractor for the other three.

Each text is then the gold answer once and a distractor three times, so its wording and length do not predict the label.
Nor does grammatical agreement: candidates share a set only if entity substitution is valid between every pair.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from phmr.core.hashing import hash_to_int
from phmr.corpus.words import compute_stem_overlap
from phmr.importers.questions.candidates import MAX_STEM_OVERLAP, Candidate

OPTION_COUNT = 4
# A candidate is tested against this many incomplete sets, those nearest to it in length.
_MAX_SEARCHED_SETS = 16
# Two texts are length-matched if longer <= _MAX_LENGTH_RATIO * shorter + _LENGTH_TOLERANCE, in characters.
_MAX_LENGTH_RATIO = 1.4
_LENGTH_TOLERANCE = 8

OptionSet = list[Candidate]


@dataclass(frozen=True)
class GroupingRule:
    """The conditions for candidates to share a set. `get_pool` must return the same key for all, and not None."""

    get_pool: Callable[[Candidate], Hashable]
    distinct_people: bool = False
    match_length: bool = True

    def can_add(self, candidate: Candidate, members: OptionSet) -> bool:
        """Return whether `candidate` can join `members`, given that they are in the same pool."""
        if self.distinct_people and any(member.person == candidate.person for member in members):
            return False
        shorter, longer = sorted([len(candidate.template), len(members[0].template)])
        if self.match_length and longer > _MAX_LENGTH_RATIO * shorter + _LENGTH_TOLERANCE:
            return False
        return all(
            _is_valid_distractor(candidate, member) and _is_valid_distractor(member, candidate) for member in members
        )


def get_name_count_pool(candidate: Candidate) -> Hashable:
    """Pool candidates by the number of people that they name, excluding those with another proper noun."""
    return None if candidate.has_proper_noun else len(candidate.people)


def get_person_pool(candidate: Candidate) -> Hashable:
    """Pool candidates by their subject and the number of people that they name."""
    return candidate.person, len(candidate.people)


def get_entity_free_pool(candidate: Candidate) -> Hashable:
    """Pool the candidates that have no pronoun and name only their subject."""
    return "entity-free" if get_name_count_pool(candidate) == 1 and not candidate.has_pronoun else None


def build_option_sets(candidates: Sequence[Candidate], rule: GroupingRule) -> tuple[list[OptionSet], list[Candidate]]:
    """Group `candidates` greedily, shortest first. Return the complete sets and the unused candidates."""
    complete_sets: list[OptionSet] = []
    incomplete_by_pool = defaultdict[Hashable, list[OptionSet]](list)
    for candidate in sorted(candidates, key=lambda item: (len(item.template), hash_to_int(item.question.id))):
        pool = rule.get_pool(candidate)
        incomplete_sets = incomplete_by_pool[pool]
        set_index = None if pool is None else _find_compatible_set(candidate, incomplete_sets, rule)
        members = [candidate] if set_index is None else [*incomplete_sets.pop(set_index), candidate]
        if len(members) == OPTION_COUNT:
            complete_sets.append(members)
        else:
            incomplete_sets.append(members)
    unused: list[Candidate] = []
    for incomplete_sets in incomplete_by_pool.values():
        for members in incomplete_sets:
            unused += members
    return complete_sets, unused


def add_to_nearest_set(candidate: Candidate, option_sets: list[OptionSet], rules: Sequence[GroupingRule]) -> None:
    """Append `candidate` to the set nearest in length that one of `rules` lets it join, if there is one."""
    for members in sorted(option_sets, key=lambda members: abs(len(members[0].template) - len(candidate.template))):
        for rule in rules:
            pools = {rule.get_pool(member) for member in (candidate, *members)}
            if len(pools) == 1 and None not in pools and rule.can_add(candidate, members):
                members.append(candidate)
                return


def _find_compatible_set(candidate: Candidate, option_sets: Sequence[OptionSet], rule: GroupingRule) -> int | None:
    """Return the index of the largest recent set that `candidate` can join, or None."""
    recent_indices = range(len(option_sets))[-_MAX_SEARCHED_SETS:]
    for index in sorted(recent_indices, key=lambda index: -len(option_sets[index])):
        if rule.can_add(candidate, option_sets[index]):
            return index
    return None


def _is_valid_distractor(distractor: Candidate, gold: Candidate) -> bool:
    overlaps_in_time = (
        distractor.clip is gold.clip
        and distractor.line.start <= gold.line.end
        and distractor.line.end >= gold.line.start
    )
    return (
        not overlaps_in_time
        and distractor.can_substitute_entities(gold)
        and compute_stem_overlap(distractor.stems, gold.stems) < MAX_STEM_OVERLAP
        and not any(map(distractor.is_similar, gold.visible_stems))
    )
