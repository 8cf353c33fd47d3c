import math
import shutil

import numpy as np
import pandas as pd
import pytest

import phmr
from phmr.corpus.traits import BIG_FIVE
from phmr.stages.ask_arguments import parse_traits

from fixtures import FAST_OPTIONS, run_cli

OPTIONS = ["Ana waves.", "Ana laughs in the garden."]
LINES = ["Bo: Who joins the others?", "Ana stirs a pot."]
ROWS = [{"speaker": "Bo", "text": "Who joins the others?"}, {"speaker": None, "text": "Ana stirs a pot."}]


@pytest.fixture(scope="module")
def model(server, small_show, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ask")
    dataset = shutil.copytree(small_show, directory / "show", ignore=shutil.ignore_patterns("videos"))
    run_cli("run", dataset, "--workspace", directory / "workspace", *FAST_OPTIONS)
    return phmr.load_model(workspace=directory / "workspace")


def test_every_context_container_gives_the_same_prediction(model):
    expected = model.ask(OPTIONS, before=LINES)
    assert expected != model.ask(OPTIONS)
    table = pd.DataFrame(ROWS)
    for context in (
        "\r\n\n".join(LINES),
        tuple(LINES),
        iter(LINES),
        np.array(LINES),
        pd.Series([math.nan, LINES[0], None, pd.NA, LINES[1]], index=range(5, 10), dtype=object),
        [("Bo", "Who joins the others?"), LINES[1]],
        [phmr.Line(0, 1, **row) for row in ROWS],
        ROWS,
        table,
        table.to_numpy(),
        [row for _, row in table.iterrows()],
    ):
        assert model.ask(OPTIONS, before=context) == expected


def test_single_record_is_parsed_as_one_line(model):
    name = model.characters[0].name
    expected = model.ask(OPTIONS, after=[f"{name}: Bye."])
    for context in ((name, "Bye."), {"speaker": name, "text": "Bye."}, phmr.Line(0, 1, "Bye.", name)):
        assert model.ask(OPTIONS, after=context) == expected


@pytest.mark.parametrize("missing", [None, math.nan, np.float32("nan"), pd.NA])
def test_missing_value_equals_omitted_argument(model, missing):
    arguments = dict.fromkeys(("person", "before", "after", "traits", "show"), missing)
    assert model.ask(OPTIONS, **arguments) == model.ask(OPTIONS)


def test_options_accept_any_ordered_iterable_and_person_accepts_a_character(model):
    character = model.characters[0]
    expected = model.ask(OPTIONS, person=character.name, before=LINES)
    for options in (np.array(OPTIONS), pd.Series(OPTIONS, index=["a", "b"]), iter(OPTIONS)):
        assert model.ask(options, person=character, before=LINES) == expected


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("options", dict(zip("AB", OPTIONS))),
        ("options", set(OPTIONS)),
        ("options", pd.DataFrame(ROWS)),
        ("options", [*OPTIONS, math.nan]),
        ("options", [b"Ana waves.", b"Ana sits."]),
        ("options", np.array([OPTIONS, OPTIONS])),
        ("options", b"ab"),
        ("options", None),
        ("before", {"Bo": "Hi."}),
        ("before", set(LINES)),
        ("before", b"Bo: Hi."),
        ("before", ("Zed", "Hi.")),
        ("before", [LINES]),
        ("before", [{"name": "Bo", "text": "Hi."}]),
        ("after", [3]),
        ("after", np.array(3)),
        ("person", 7),
        ("person", ["Ana"]),
        ("show", pd.Series(["a", "b"])),
    ],
)
def test_ask_rejects_ambiguous_or_invalid_argument(model, parameter, value):
    with pytest.raises(phmr.InputError, match=parameter.removesuffix("s")):
        model.ask(**{"options": OPTIONS, parameter: value})


@pytest.mark.parametrize("types", ["gold", None, ["given"], np.array(["given", "predicted"])])
def test_predict_rejects_unknown_types(model, small_show, types):
    with pytest.raises(phmr.InputError, match="'given' or 'predicted'"):
        model.predict(small_show, types)


def test_scores_are_read_by_label_and_must_be_finite():
    scores = (0.1, 0.2, 0.3, 0.4, 0.5)
    labeled = pd.Series(scores, index=BIG_FIVE.columns)
    for traits in (labeled.sort_index(), labeled.to_dict(), pd.Series(scores), np.array(scores), iter(scores)):
        assert parse_traits(traits, BIG_FIVE) == scores
    for traits in (set(scores), b"abcde", labeled.rename(str.upper), [*scores[:4], math.nan], [*scores[:4], pd.NA]):
        with pytest.raises(ValueError, match="`traits`"):
            parse_traits(traits, BIG_FIVE)
