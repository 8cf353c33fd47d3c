"""Training hyperparameters, and the selection of a reasoner's inputs."""

from typing import Literal

from pydantic import Field

from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modality


class TrainSettings(FrozenModel):
    """Training hyperparameters. The defaults are those of the paper's Appendix C, where it gives any.

    `patience` is the number of epochs without improvement before early stopping. `warmup` is a fraction of all steps.
    `calibrate` enables temperature scaling on the dev split.
    """

    epochs: int = Field(default=20, gt=0)
    patience: int = Field(default=5, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    batch_size: int = Field(default=32, gt=0)
    learning_rate: float = Field(default=7e-5, gt=0)
    fusion_learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: float = Field(default=0.05, ge=0, lt=1)
    calibrate: bool = True


class View(FrozenModel):
    """The inputs that a reasoner receives. Every value other than the default is an experimental control.

    `personality` selects the gold labels (`given`), `predicted` labels, labels `shuffled` among the characters, name
    `tags` without labels, or `none`. `context` selects the question's `own` context, `none`, that of an `other` clip,
    only the `past` or the `future`, or only the lines of `others` than the target person.
    `margin` is the minimum number of seconds by which the masked span is widened, for every modality.
    `anonymize` replaces names with pseudonyms for a reasoner that reads examples; token readers never see names.
    """

    modalities: tuple[Modality, ...]
    personality: Literal["given", "predicted", "shuffled", "tags", "none"] = "given"
    context: Literal["own", "none", "other", "past", "future", "others"] = "own"
    margin: float = 0
    anonymize: bool = False
