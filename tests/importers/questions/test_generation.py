import itertools
import random
import re
from collections import Counter

import pytest

from phmr.corpus.hiding import NO_WINDOWS, scene_of
from phmr.corpus.records import Character, Clip, Dataset, Line
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.splits import hash_to_split
from phmr.corpus.words import compute_stem_overlap, extract_stems
from phmr.evaluation.audit import audit_dataset
from phmr.importers.questions.generation import generate_questions
from phmr.stages.workspace import Workspace

PRONOUNS = {"Ann": "her", "Eve": "her", "Bo": "his", "Otto": "his"}
PARTNERS = {"Ann": "Bo", "Bo": "Ann", "Eve": "Otto", "Otto": "Eve"}
WORDS = ["".join(letters) for letters in itertools.product("bdgkmt", "aiou", "lnr", "eo")]


def generate_english_note(person, rng):
    verb, noun, location = rng.sample(WORDS, 3)
    companion = rng.choice(["", f" with {PARTNERS[person]}"])
    return f"{person} {verb}s {PRONOUNS[person]} {noun} in the {location}{companion}"


def generate_russian_note(person, rng):
    gendered_verb = "взяла" if PRONOUNS[person] == "her" else "взял"
    return f"{person} {gendered_verb} {' '.join(rng.sample(WORDS, 3))}"


def build_dataset(generate_note, episode_count=60):
    rng = random.Random(0)
    clips = {}
    for episode_index in range(episode_count):
        name = f"ep{episode_index}"
        notes = [Line(start, start + 3, generate_note(rng.choice(list(PRONOUNS)), rng)) for start in range(0, 100, 10)]
        clips[name] = Clip(name, name, hash_to_split(name), behaviors=notes)
    return Dataset(DatasetSettings(context=60), [], [Character(name) for name in PRONOUNS], clips)


def extract_action(text):
    """Return the words of `text` that entity substitution leaves unchanged."""
    return tuple(word for word in text.split() if word.islower() and word not in PRONOUNS.values())


def extract_stems_without_names(text):
    return extract_stems(re.sub("Ann|Eve|Bo|Otto|安娜", " ", text))


def test_every_option_is_grammatical_for_question_subject():
    dataset = build_dataset(generate_english_note)
    notes = [line.text for clip in dataset.clips.values() for line in clip.behaviors]
    original_subjects = {extract_action(note): note.split()[0] for note in notes}
    generate_questions(dataset)
    assert len(dataset.questions) >= 590
    option_uses = []
    for question in dataset.questions:
        person = question.person
        pattern = rf"{person} \w+ {PRONOUNS[person]} \w+ in the \w+( with {PARTNERS[person]})?"
        assert all(re.fullmatch(pattern, option) for option in question.options)
        option_uses += [(person, extract_action(option)) for option in question.options]
    assert set(Counter(action for _, action in option_uses).values()) == {4}
    assert sum(original_subjects[action] != person for person, action in option_uses) > 300
    assert audit_dataset(Workspace.open("unused"), [dataset], {}).findings == []


def test_non_english_options_preserve_gender_agreement():
    dataset = build_dataset(generate_russian_note)
    generate_questions(dataset)
    mixed_count = 0
    for question in dataset.questions:
        verbs = {option.split()[1] for option in question.options}
        mixed_count += len(verbs) > 1
    assert mixed_count < 0.04 * len(dataset.questions)


@pytest.mark.parametrize("duplicate", ["Ann opens the old window", "Ann is opening the window", "安娜打开了那扇旧窗户"])
def test_no_option_is_similar_to_visible_behavior(duplicate):
    dataset = build_dataset(generate_english_note)
    original = "Ann opens the old window" if duplicate.isascii() else "安娜打开旧窗户"
    dataset.characters[0] = Character("Ann", aliases=("安娜",))
    dataset.clips["ep0"].behaviors += [Line(104, 107, original), Line(107, 109, duplicate)]
    generate_questions(dataset)
    assert {104, 107} <= {question.start for question in dataset.questions}
    for question in dataset.questions:
        scene = scene_of(question, dataset.clips[question.clip], NO_WINDOWS, dataset.settings)
        assert scene.behaviors
        for option, line in itertools.product(question.options, scene.behaviors):
            overlap = compute_stem_overlap(extract_stems_without_names(option), extract_stems_without_names(line.text))
            assert overlap <= 0.5


def test_behavior_repeated_in_visible_dialogue_is_skipped():
    dataset = build_dataset(generate_english_note, episode_count=12)
    for clip in dataset.clips.values():
        clip.dialogue = [Line(5, 6, f"Look! {clip.behaviors[0].text}!", "Bo")]
    assert generate_questions(dataset)["note that a line nearby repeats"] == 12
    assert all(question.start > 0 for question in dataset.questions)
