"""The cache keys of stage outputs, which cover all that an output depends on, including phmr's source code.

An edit or an upgrade therefore never reuses a stale result. Features are not keyed here: they take hours to compute, so
their keys hold a version that is incremented only when their values change.
"""

import functools
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from phmr.core.hashing import hash_bytes, hash_values
from phmr.core.plugins import read_source
from phmr.features.text.model_identity import identify_text_model
from phmr.models.settings import ModelSettings
from phmr.models.spec import Role
from phmr.store.results import Ref

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Every other source file of the package enters the keys, so a new module can't be forgotten. These affect no result:
_UNKEYED_PATTERNS = (
    # They only start jobs, and hand them settings and data whose values are keyed.
    *(f"{layer}/*" for layer in ("cli", "deployments", "flows", "tasks", "stages", "importers")),
    # Their features are keyed by content.
    "features/video/*",
    "features/audio*",
    # A registered network's source is in the keys of its own jobs only: see `ModelSpec.hash_code`.
    "models/reasoners/[!_]*",
    "models/predictors/[!_]*",
)


@functools.cache
def list_keyed_sources(stage: str) -> list[Path]:
    """List the package's source files and templates that enter the keys of `stage`."""
    unkeyed_patterns = _UNKEYED_PATTERNS if stage == "report" else (*_UNKEYED_PATTERNS, "report/*")
    sources = []
    for path in sorted(_PACKAGE_DIRECTORY.glob("*/**/*.*", recurse_symlinks=True)):
        name = path.relative_to(_PACKAGE_DIRECTORY).as_posix()
        if path.suffix in (".py", ".jinja", ".css") and not any(fnmatch(name, pattern) for pattern in unkeyed_patterns):
            sources.append(path)
    return sources


@functools.cache
def _hash_sources(stage: str) -> str:
    """Hash the keyed sources of `stage`. Each is read once per process, as imported code is."""
    return hash_values([hash_bytes(read_source(path)) for path in list_keyed_sources(stage)])


@dataclass(frozen=True)
class CacheKey:
    """A `stage`, and the `inputs` that its output depends on. Their names are stored in run records."""

    stage: str
    inputs: dict[str, Any]

    def flatten(self) -> dict[str, str]:
        """Return the hash of each input, and of each field of a settings input, so that two runs can be compared."""
        hashes = {"phmr's code": _hash_sources("report" if self.stage == "report" else "train")}
        for name, value in self.inputs.items():
            if isinstance(value, BaseModel) and not isinstance(value, Ref):
                hashes |= {f"{name}.{field}": hash_values(setting) for field, setting in value}
            else:
                hashes[name] = hash_values(value.key if isinstance(value, Ref) else value)
        return hashes

    @property
    def ref(self) -> Ref:
        """The reference to the output in the result store."""
        return Ref(stage=self.stage, key=hash_values(self.stage, self.flatten()))


def get_model_key_inputs(model: ModelSettings, role: Role) -> dict[str, object]:
    """Return the cache key inputs of the network in `role`. Text models and code enter by content, not by path."""
    text_models = {
        f"model.{setting}": identify_text_model(name, f"--set model.{setting}=")
        for setting, name in model.get_text_models(role).items()
    }
    return {**model.get_effective_settings(role), **text_models, "the model's code": model.get_spec(role).hash_code()}
