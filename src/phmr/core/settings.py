"""The base class of settings, their validation, and suggestions for unknown keys."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from phmr.core.errors import InputError, Problem
from phmr.core.hashing import hash_values
from phmr.core.text import read_text

# Accepts the string "a,b" for a list field.
COMMA_SEPARATED = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
_MAX_SUGGESTIONS = 3
# Below this ratio, difflib pairs unrelated short names.
_MIN_SIMILARITY = 0.7


class FrozenModel(BaseModel):
    """The base class of settings and stored records. It is immutable, and rejects unknown keys."""

    # `defer_build` shortens start-up: a command uses few of the validators.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __hash__(self) -> int:
        return hash(tuple(hash_values(value) if isinstance(value, dict) else value for value in vars(self).values()))

    @classmethod
    def from_user_input(cls, values: dict[str, Any], origin: str | Path) -> Self:
        """Validate `values`. An error names their `origin`, which is a file or an option."""
        return validate_settings(cls, values, origin)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.model_validate({**dict(self), **changes})


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file `path`, or raise `InputError`."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}", path) from None


def validate_settings[Model: BaseModel](model_class: type[Model], values: dict[str, Any], origin: str | Path) -> Model:
    """Build `model_class` from `values`, or raise an `InputError` that lists each invalid key in `origin`."""
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            if detail["type"] == "extra_forbidden":
                message = _describe_unknown_key(model_class, detail["loc"], detail["input"])
            else:
                message = f"{detail['msg']}, not {detail['input']!r}"
            dotted_key = ".".join(map(str, detail["loc"]))
            problems.append(Problem(str(origin), None, f"{dotted_key}: {message}"))
        raise InputError(problems) from None


def _describe_unknown_key(root: type[BaseModel], location: Sequence[str | int], value: Any) -> str:
    """Describe the unknown key at `location` in `root`, with the likely keys and the valid keys of its section."""
    keys = _list_keys(root)
    section = ".".join(part for part in location[:-1] if isinstance(part, str))
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    name = str(location[-1])
    suggestions = _suggest_keys(name, siblings, keys)
    if isinstance(value, Mapping) and value:
        # The section is unknown, as in optimizer.lr, so the key inside it is the better clue.
        suggestions = _suggest_keys(str(next(iter(value))), [], keys) or suggestions
    hint = f"; did you mean {' or '.join(suggestions[:_MAX_SUGGESTIONS])}?" if suggestions else "."
    scope = f"keys of {section}" if section else "top-level keys"
    return f"no such setting{hint} Valid {scope}: {', '.join(map(_get_name, siblings)) or 'none'}"


def _list_keys(model: type[BaseModel]) -> list[str]:
    """List the dotted keys of `model`, including its sections, which may be optional or repeated."""
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, BaseModel):
                keys += [f"{name}.{key}" for key in _list_keys(member)]
    return keys


def _get_name(key: str) -> str:
    return key.rpartition(".")[2]


def _suggest_keys(name: str, siblings: Sequence[str], keys: Sequence[str]) -> list[str]:
    """Match `name` exactly in any section, then approximately among its `siblings`, then among all `keys`."""
    name = name.lower().replace("-", "_")
    return (
        [key for key in keys if name in (_get_name(key), key.replace(".", "_"))]
        or [_get_name(key) for key in _match_spelling(name, siblings)]
        or _match_abbreviation(name, siblings)
        or _match_spelling(name, keys)
        or _match_abbreviation(name, keys)
    )


def _match_spelling(name: str, keys: Sequence[str]) -> list[str]:
    closest = difflib.get_close_matches(name, [_get_name(key) for key in keys], 1, _MIN_SIMILARITY)
    return [key for key in keys if _get_name(key) in closest]


def _match_abbreviation(name: str, keys: Sequence[str]) -> list[str]:
    """Find the keys that have `name` as their initials (lr), or as the prefix of a word (batch)."""
    matches = []
    for key in keys:
        words = _get_name(key).split("_")
        initials = "".join(word[:1] for word in words)
        if name == initials or (len(name) > 2 and any(word.startswith(name) for word in words)):
            matches.append(key)
    return matches
