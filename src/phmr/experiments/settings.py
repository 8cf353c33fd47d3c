"""The complete settings, with the sections for studies, retraining and Ray."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from phmr.core.errors import InputError
from phmr.core.plugins import PluginReference, parse_references
from phmr.core.settings import COMMA_SEPARATED, FrozenModel
from phmr.corpus.modalities import MODALITIES, validate_modality_name
from phmr.corpus.records import Dataset
from phmr.corpus.settings import SplitSettings
from phmr.corpus.traits import SCHEMES
from phmr.features.runtime import RuntimeSettings
from phmr.models.settings import validate_reasoner_name
from phmr.training.settings import TrainSettings

StudyPart = Literal["1", "2", "3", "4", "5", "6", "7", "words", "controls", "person"]


class StudySettings(FrozenModel):
    """The settings of `phmr study`. `folds=0` uses the dataset's split instead of cross-validation.

    `workers=0` uses one worker per core, up to eight. `models` are compared with `model.reasoner` in table 4.
    """

    seeds: int = Field(default=4, gt=0)
    folds: int = Field(default=0, ge=0)
    tables: tuple[StudyPart, ...] = Field(
        default=("1", "2", "3", "4", "5", "6", "7", "words", "controls"), min_length=1
    )
    models: tuple[str, ...] = ("fvta", "tvqa", "prm")
    workers: int = Field(default=0, ge=0)

    @field_validator("tables", "models", mode="before")
    @classmethod
    def _parse_names(cls, value: Any) -> Any:
        return [str(item) for item in value] if isinstance(value, list | tuple) else str(value).split(",")

    @field_validator("models")
    @classmethod
    def _validate_reasoner_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(validate_reasoner_name(name.strip()) for name in names)

    @field_validator("folds")
    @classmethod
    def _validate_fold_count(cls, folds: int) -> int:
        if folds in (1, 2):
            raise ValueError("needs at least 3 folds: one each for test, dev and training")
        return folds


class RetrainSettings(FrozenModel):
    """The promotion rule. A challenger must exceed the champion's dev accuracy by `margin`, a fraction."""

    margin: float = Field(default=0, ge=-1, le=1)


class RaySettings(FrozenModel):
    """A Ray cluster's `address` (`local` starts one), and the resources for each extraction batch and training job."""

    address: str | None = None
    cpus: int = Field(default=1, gt=0)
    extraction_gpus: float = Field(default=0, ge=0)
    training_gpus: float = Field(default=0, ge=0)


class Settings(RuntimeSettings):
    """All user settings. `forecast` and `traits` override the dataset's settings.

    Without `controls`, a run trains only its main reasoner, and compares it with the longest option.

    `types_from` is a saved model that imputes the labels missing from the character list. `start_from` is a saved
    model whose weights initialize the reasoner.

    Learning rates that suit one kind of reasoner handicap another. So in a study, a reasoner that reads another input
    type than `model.reasoner` trains with its entry of `train_by_input`. `load_settings` derives those from each
    type's preset and from the user's changes to `train` and `other_train`.
    """

    train: TrainSettings = TrainSettings()
    other_train: TrainSettings | None = None
    train_by_input: dict[str, TrainSettings] = Field(default_factory=dict)
    split: SplitSettings = SplitSettings()
    study: StudySettings = StudySettings()
    retrain: RetrainSettings = RetrainSettings()
    modalities: Annotated[tuple[Annotated[str, AfterValidator(validate_modality_name)], ...], COMMA_SEPARATED] = Field(
        default=MODALITIES, min_length=1
    )
    controls: bool = True
    forecast: bool = False
    traits: str = Field(default="auto", pattern=f"^(auto|{'|'.join(SCHEMES)})$")
    types_from: str | None = None
    start_from: str | None = None
    ray: RaySettings = RaySettings()

    def list_plugins(self) -> list[PluginReference]:
        """List every plugin that these settings reference."""
        return [*super().list_plugins(), *parse_references(self.study.models)]

    def get_train_settings(self, reasoner: str) -> TrainSettings:
        """Return `train` if `reasoner` reads the same input type as `model.reasoner`, and else its own settings."""
        spec = self.model.replace(reasoner=reasoner).get_spec("reasoner")
        main_spec = self.model.get_spec("reasoner")
        if spec.reads == main_spec.reads:
            return self.train
        return self.train_by_input.get(spec.reads) or self.other_train or self.train

    def apply_to(self, dataset: Dataset) -> Dataset:
        """Apply `forecast` and `traits` to `dataset`. A run can enable a dataset's `forecast`, but not disable it."""
        settings = dataset.settings.replace(forecast=True) if self.forecast else dataset.settings
        scheme = dataset.scheme if self.traits == "auto" else self.traits
        dataset = replace(dataset, settings=settings, scheme=scheme)
        if self.traits != "auto" and not dataset.types():
            raise InputError(f"traits={self.traits}, but no character has any")
        return dataset
