import pytest

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.evaluation.language import MULTILINGUAL_ENCODER, find_non_english_text

SENTENCES = {
    "English": ["I do n't know , Ann .", "Hola , amigo !", "WHERE 'S MY CUP ?", "Uh-huh .", "Bo shuts the door ."],
    "Spanish": ["No sé dónde está mi taza.", "Ana cierra la puerta y se sienta.", "¿Quieres venir conmigo?"],
    "German": ["Ich weiß nicht, wo meine Tasse ist.", "Anna schließt die Tür.", "Kommst du morgen mit?"],
    "Chinese": ["我不知道我的杯子在哪里。", "她关上门坐了下来。", "你明天跟我一起去吗？"],
}


def make_dataset(dialogue, options=()):
    clip = Clip("clip", "group", dialogue=[Line(start, start + 1, text) for start, text in enumerate(dialogue)])
    questions = [Question(str(index), "clip", 0, 1, tuple(options), 0) for index in range(5)] if options else []
    return Dataset(DatasetSettings(), questions, [], {"clip": clip})


@pytest.mark.parametrize("language", ["Spanish", "German", "Chinese"])
@pytest.mark.parametrize("repeat_count", [1, 5000])
def test_the_finding_names_the_language_and_a_multilingual_encoder(language, repeat_count):
    (problem,) = find_non_english_text(make_dataset(SENTENCES[language] * repeat_count))
    assert problem.kind == "non-english"
    assert language in problem.cause
    assert f"model.text_encoder={MULTILINGUAL_ENCODER}" in problem.cause
    assert f"model.line_encoder={MULTILINGUAL_ENCODER}" in problem.cause


def test_non_english_options_are_found_beside_english_dialogue():
    (problem,) = find_non_english_text(make_dataset(SENTENCES["English"] * 500, SENTENCES["German"]))
    assert "questions (German)" in problem.cause


def test_a_non_english_part_at_the_end_is_found():
    (problem,) = find_non_english_text(make_dataset(SENTENCES["English"] * 4000 + SENTENCES["Spanish"] * 2000))
    assert "Spanish" in problem.cause


@pytest.mark.parametrize(
    "dialogue",
    [[], ["Ja"], ["12 34", "♪"] * 50, SENTENCES["English"] * 50, SENTENCES["English"] * 500 + SENTENCES["German"] * 10],
)
def test_english_and_undetermined_text_has_no_finding(dialogue):
    assert find_non_english_text(make_dataset(dialogue)) == []


def test_the_synthetic_show_has_no_finding(small_show):
    assert find_non_english_text(read_valid_dataset(small_show).dataset) == []
