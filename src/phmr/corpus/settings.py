"""The settings that belong to a dataset."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from phmr.core.settings import FrozenModel
from phmr.core.text import normalize_text
from phmr.corpus.modalities import Modality


class DatasetSettings(FrozenModel):
    """The contents of `dataset.toml`. Times are seconds. With `forecast`, a question sees only its past.

    `options_within` says among which clips generated questions share their options.
    """

    dialogue_margin: float = Field(default=0, ge=0)
    behavior_margin: float = Field(default=0, ge=0)
    video_margin: float = Field(default=0, ge=0)
    context: float = Field(default=120, gt=0)
    forecast: bool = False
    frame_rate: float = Field(default=3, gt=0, le=240)
    features: str | None = None
    feature_recipe: str | None = None
    options_within: Literal["group", "split"] | None = None
    note: Annotated[str, AfterValidator(normalize_text)] | None = None

    def get_margin(self, modality: Modality) -> float:
        """Return the seconds that are masked on each side of a question's span in `modality`.

        Any other dense modality may hold speech as well as action, so it gets the larger of those two margins.
        """
        margins = {"dialogue": self.dialogue_margin, "behavior": self.behavior_margin, "video": self.video_margin}
        return margins.get(modality, max(self.dialogue_margin, self.video_margin))


class SplitSettings(FrozenModel):
    """How a dataset is split.

    With a `fold`, the split is that fold of a cross-validation by group, whatever `clips.split` says.
    """

    folds: int = Field(default=5, ge=3)
    fold: int | None = Field(default=None, ge=0)

    def normalize(self) -> Self:
        """Return the settings as they enter a cache key. Without a `fold`, `folds` has no effect and is reset."""
        return type(self)() if self.fold is None else self

    @model_validator(mode="after")
    def _validate_fold(self) -> Self:
        if self.fold is not None and self.fold >= self.folds:
            raise ValueError(f"fold counts from 0 and must be below folds ({self.folds}), but is {self.fold}")
        return self
