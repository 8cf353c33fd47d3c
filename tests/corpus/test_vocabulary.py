import subprocess
import sys

import pytest

from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.records import Character, Clip, Dataset, Line
from phmr.corpus.settings import DatasetSettings, SplitSettings
from phmr.corpus.splits import assign_splits
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary

PRINT_VOCABULARY_PROGRAM = """
import sys
from pathlib import Path

from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.vocabulary import fit_vocabulary

print(fit_vocabulary(parse_dataset(Path(sys.argv[1])).dataset, 300).pieces)
"""


def make_characters(*names):
    return [Character(name) for name in names]


def test_vocabulary_is_deterministic_across_processes(small_show):
    command = [sys.executable, "-c", PRINT_VOCABULARY_PROGRAM, small_show]
    outputs = {subprocess.check_output(command) for _ in range(4)}
    assert len(outputs) == 1


def test_vocabulary_is_fitted_only_on_the_training_split(small_show):
    dataset = assign_splits(parse_dataset(small_show).dataset, SplitSettings())
    original_vocabulary = fit_vocabulary(dataset, 300)
    new_lines = [Line(0, 1, "zzyzx quuxification")] * 50
    dataset.clips["ep07"].dialogue += new_lines
    assert fit_vocabulary(dataset, 300) == original_vocabulary
    dataset.clips["ep00"].dialogue += new_lines
    assert "zzyzx" in fit_vocabulary(dataset, 300).pieces


def test_tag_is_encoded_as_one_token(small_show):
    dataset = assign_splits(parse_dataset(small_show).dataset, SplitSettings())
    vocabulary = fit_vocabulary(dataset, 300)
    lexicon = Lexicon(vocabulary, [Character("Aaron"), *dataset.characters])
    name = dataset.characters[0].name
    (token_ids,) = lexicon.encode([lexicon.replace_names_with_tags(name, "")])
    assert token_ids == [vocabulary.pieces.index(vocabulary.tags[name])]


@pytest.mark.parametrize(
    ("text", "expected_tagged", "expected_anonymized"),
    [
        ("小明走进房间", "Person 2 走进房间", "? 走进房间"),
        ("OK小明3点见阿芳", "OK Person 2 3点见阿芳", "OK ? 3点见 ?"),
        ("철수가 왔다", "Person 3 가 왔다", "? 가 왔다"),
        ("철수에게는 Ann이", "Person 3 에게는 Person 1 이", "? 에게는 ? 이"),
        ("철수세미", "철수세미", "철수세미"),
    ],
)
def test_names_are_tagged_and_anonymized_in_scripts_without_spaces(text, expected_tagged, expected_anonymized):
    characters = make_characters("Ann", "小明", "철수")
    clip = Clip("a", "a", "train", [Line(0, 1, "你好", "阿芳")])
    dataset = Dataset(DatasetSettings(), [], characters, {"a": clip})
    lexicon = Lexicon(fit_vocabulary(dataset, 100), characters)
    assert lexicon.replace_names_with_tags(text, "a") == expected_tagged
    assert lexicon.anonymize(text, "a", "?") == expected_anonymized


def test_vocabulary_of_bundle_format_1_matches_names_literally():
    characters = make_characters("Ruby", "Nora Vale", "철수")
    vocabulary = fit_vocabulary(Dataset(DatasetSettings(), [], characters, {}), 100)
    format_1_vocabulary = vocabulary.model_validate(vocabulary.model_dump(exclude={"literal_names"}))
    lexicon = Lexicon(format_1_vocabulary, characters)
    assert lexicon.replace_names_with_tags("a ruby, Nora, 철수가", "a") == "a Person 2, Nora, 철수가"
