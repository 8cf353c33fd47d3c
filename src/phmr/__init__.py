"""Predicts what a person does at a hidden moment of a video, from its context and their personality.

Each name is imported on first use, so `import phmr` is instant. In a checkout, five subpackages are symbolic links to
the top-level directories of the same names, for type checkers and editable installs. A wheel is built without them.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "core.errors": ("Incomplete", "InputError"),
    "corpus.example": ("Example",),
    "corpus.hiding": ("Scene",),
    "corpus.records": ("Character", "Clip", "Dataset", "Line", "Question"),
    "flows": ("extract", "retrain", "run", "study"),
    "models.backbones.base": ("Backbone",),
    "models.inputs": ("Batch", "Sizes"),
    "models.layers": ("Embedder", "Predictor", "Reasoner", "masked_max", "masked_mean", "masked_softmax"),
    "models.settings": ("ModelSettings",),
    "stages.model": ("Model", "load_model"),
    "stages.check_model": ("check_model",),
    "stages.loading": ("load_dataset", "load_features", "visible_context"),
}

if TYPE_CHECKING:
    from phmr.core.errors import Incomplete, InputError
    from phmr.corpus.example import Example
    from phmr.corpus.hiding import Scene
    from phmr.corpus.records import Character, Clip, Dataset, Line, Question
    from phmr.flows import extract, retrain, run, study
    from phmr.models.backbones.base import Backbone
    from phmr.models.inputs import Batch, Sizes
    from phmr.models.layers import Embedder, Predictor, Reasoner, masked_max, masked_mean, masked_softmax
    from phmr.models.settings import ModelSettings
    from phmr.stages.check_model import check_model
    from phmr.stages.loading import load_dataset, load_features, visible_context
    from phmr.stages.model import Model, load_model
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f".{home}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "Backbone",
    "Batch",
    "Character",
    "Clip",
    "Dataset",
    "Embedder",
    "Example",
    "Incomplete",
    "InputError",
    "Line",
    "Model",
    "ModelSettings",
    "Predictor",
    "Question",
    "Reasoner",
    "Scene",
    "Sizes",
    "check_model",
    "extract",
    "load_dataset",
    "load_features",
    "load_model",
    "masked_max",
    "masked_mean",
    "masked_softmax",
    "retrain",
    "run",
    "study",
    "visible_context",
]
