import pytest

from phmr.core.errors import Incomplete, InputError, WorkError
from phmr.core.option_names import use_command_line_names
from phmr.stages.settings import load_settings

from fixtures import run_cli


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.lr", "did you mean train.learning_rate?"),
        ("other_train.wd", "did you mean other_train.weight_decay?"),
        ("train.batch-size", "did you mean train.batch_size"),
        ("bs", "did you mean train.batch_size"),
        ("epochs", "did you mean train.epochs"),
        ("model.epochs", "did you mean train.epochs"),
        ("optimizer.lr", "did you mean train.learning_rate"),
        ("trian.seed", "did you mean train.seed"),
        ("train.width", "did you mean model.width"),
        ("study.zzz", "no such setting. Valid keys of study: seeds, folds,"),
        ("zzz", "Valid top-level keys:"),
    ],
)
def test_unknown_key_error_suggests_similar_or_valid_keys(key, expected):
    with pytest.raises(InputError) as raised:
        load_settings(overrides={key: 1})
    assert expected in str(raised.value)


def test_settings_error_names_the_cli_option_or_keyword_argument(tmp_path):
    assert run_cli("run", tmp_path, "--set", "train.lr=", status=2).err.startswith("phmr: --set: train.lr: ")
    with pytest.raises(InputError, match=r"^`overrides`: train\.lr: "):
        load_settings(overrides=["train.lr="])


@pytest.mark.parametrize("make_error", [InputError, WorkError, lambda message: Incomplete({"clip": message}, None)])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("give --set model.width=8 --set model.heads=2.", 'give overrides={"model.width": "8", "model.heads": "2"}.'),
        ("give --set code=a.py:A,b.py:B, or --model", 'give overrides={"code": "a.py:A,b.py:B"}, or `model`'),
        ("can't write --out; it isn't empty, so use --overwrite", "`out`; it isn't empty, so use `overwrite=True`"),
        ("use --preset best", 'use preset="best"'),
        ("run `phmr study --folds 5`", "run `phmr study --folds 5`"),
        ("models--org--name/--out: 'wait --set it' is not a time", "models--org--name/--out: 'wait --set it' is"),
    ],
)
def test_options_are_keyword_arguments_outside_the_cli(make_error, message, expected):
    error = make_error(message)
    assert expected in str(error)
    with use_command_line_names():
        assert message in str(error)
