import csv
import random
from pathlib import Path

import numpy as np
import pytest

import phmr as library
from phmr.core.errors import InputError
from phmr.corpus.formats.dataset_reader import read_characters
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.traits import BIG_FIVE, MBTI, fit_trait_scheme
from phmr.stages.demo import make_show

SCORES_HEADER = "Name,Openness,Conscientiousness,Extraversion,Agreeableness,Neuroticism\n"


def parse_big_five(directory, content):
    """Parse `content` as a character list, and return its Big Five labels and its joined problem messages."""
    path = directory / "cast.csv"
    path.write_text(content)
    problems = []
    characters = read_characters(path, problems)
    return [character.big_five for character in characters], " ".join(problem.cause for problem in problems)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name,Big Five\nAna,rcoei\nBo,\n", ["RCOEI", None]),
        ("name,mbti,big_five\nAna,INTJ,SLUAN\n", ["SLUAN"]),
        (SCORES_HEADER + "Ana,1,2,3,4,5\nBo,,,,,\nTotal,1,2,3,4,5\n", [(3, 5, 2, 4, 1), None]),
        (SCORES_HEADER.replace(",", ";") + "Ana;1,5;2;-3;4;50%\n", [(-3, 50, 2, 4, 1.5)]),
    ],
)
def test_big_five_are_parsed_as_letters_or_scores(tmp_path, text, expected):
    assert parse_big_five(tmp_path, text) == (expected, "")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name,big_five\nAna,OCEAN\n", "not one of the 32 Big Five types"),
        (SCORES_HEADER + "Ana,1,2,,4,5\n", "extraversion is missing"),
        (SCORES_HEADER + "Ana,high,2,3,4,5\n", "openness 'high' is not a number"),
        (SCORES_HEADER + "Ana,1e999,2,3,4,5\n", "openness '1e999' is not a number"),
        (SCORES_HEADER.replace("\n", ",big_five\n") + "Ana,1,2,3,4,5,\nBo,,,,,,RCOEI\n", "give all of them one kind"),
        (
            SCORES_HEADER.replace("Extraversion", "Extroversion") + "Ana,1,2,3,4,5\n",
            "is 'Extroversion' the extraversion",
        ),
    ],
)
def test_invalid_big_five_labels_are_reported(tmp_path, text, expected_message):
    assert expected_message in parse_big_five(tmp_path, text)[1]


def test_type_target_is_one_hot_and_score_target_preserves_the_mean():
    probabilities = MBTI.to_type_probabilities(np.array(MBTI.encode("INFJ")))
    assert probabilities.tolist() == [float(type_name == "INFJ") for type_name in MBTI.types]
    traits = np.random.default_rng(0).random((3, 5))
    np.testing.assert_allclose(BIG_FIVE.to_expected_traits(BIG_FIVE.to_type_probabilities(traits)), traits)


def make_big_five_show(directory, use_scores):
    """Generate the demo show with MBTI mapped to the Big Five: E to high extraversion, T to calm, and so on."""
    make_show(directory, video=False)
    path = directory / "characters.csv"
    rng = random.Random(0)
    rows = [["name", *(BIG_FIVE.columns if use_scores else ["big_five"])]]
    for character in csv.DictReader(path.read_text().splitlines()):
        is_high_by_axis = [letter in character["mbti"] for letter in "EFJFN"]
        scores = [round(3 + (1 if is_high else -1) * rng.uniform(0.5, 1.5), 2) for is_high in is_high_by_axis]
        rows.append([character["name"], *(scores if use_scores else [BIG_FIVE.to_type(is_high_by_axis)])])
    with path.open("w") as file:
        csv.writer(file).writerows(rows)
    return directory


def test_score_scale_is_fitted_on_the_training_cast_and_scores_round_trip(tmp_path):
    dataset = library.load_dataset(make_big_five_show(tmp_path / "show", use_scores=True))
    scheme = fit_trait_scheme(dataset)
    test_character = dataset.labelled("test")[0].person
    write_tables(dataset, tmp_path)
    assert read_characters(tmp_path / "characters.csv", []) == dataset.characters
    gold_scores = dataset.types()[test_character]
    assert list(scheme.to_scores(scheme.encode(gold_scores)).values()) == pytest.approx(gold_scores)
    dataset.characters = [character for character in dataset.characters if character.name != test_character]
    assert fit_trait_scheme(dataset) == scheme
    with pytest.raises(InputError, match="another scale"):
        scheme.encode((80, 20, 50, 50, 50))


@pytest.mark.parametrize("use_scores", [False, True])
def test_big_five_work_end_to_end_in_predictor_reasoner_and_report(phmr, tmp_path, use_scores):
    show = make_big_five_show(tmp_path / "show", use_scores)
    summary = phmr("run", show, "--set=train.epochs=15", "--set=modalities=dialogue").json
    verdicts = {hypothesis["claim"]: hypothesis["verdict"] for hypothesis in summary["verdicts"]}
    baseline = "the mean score" if use_scores else "the majority letter"
    assert verdicts["Personality, against none"] == "helps"
    assert verdicts[f"Predicting types of unseen characters from D, against {baseline}"] == "helps"
    (row,) = summary["tables"]["table-6"]
    assert row["r of extraversion" if use_scores else "S/R right"] > 60
    assert "Big Five personality" in Path(summary["report"]).read_text(encoding="utf-8")
    speaker = phmr("personality", show).json["speakers"][0]
    assert (len(speaker["type"]), len(speaker["scores"])) == (5, 5 * use_scores)

    model = library.load_model(workspace=tmp_path / "workspace")
    options = ["Ana joins others in the garden.", "Ana slips behind in the garden."]
    if use_scores:
        social_traits = (4, 3, 3, 3, 3)
        reserved_traits = dict.fromkeys(BIG_FIVE.columns, 3) | {"extraversion": 2}
    else:
        social_traits = "SCOAI"
        reserved_traits = "RCOAI"
    social = model.ask(options, person="Ana", before="Bo: The roses need water.", traits=social_traits)
    reserved = model.ask(options, person="Ana", before="Bo: The roses need water.", traits=reserved_traits)
    assert social.probabilities[0] > reserved.probabilities[0]


def test_traits_setting_selects_the_scheme(text_show):
    with pytest.raises(InputError, match="no character has any"):
        library.load_dataset(text_show, overrides=["traits=big_five"])
    (text_show / "characters.csv").write_text("name,mbti,big_five\nAna,INTJ,RCOEI\n")
    assert library.load_dataset(text_show, overrides=["traits=auto"]).types() == {"Ana": "INTJ"}
    assert library.load_dataset(text_show, overrides=["traits=big_five"]).types() == {"Ana": "RCOEI"}
