"""The settings that select the video and audio backbones."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from phmr.core.plugins import REFERENCE_FORMS, is_plugin, make_absolute
from phmr.core.settings import FrozenModel
from phmr.models.backbones import FAMILIES, MEAN_COLOR, SIGLIP


@dataclass(frozen=True)
class BackboneChoice:
    """A backbone's name and its weights."""

    name: str
    weights: str

    @property
    def is_file(self) -> bool:
        """Whether `weights` is a path."""
        return self.weights not in ("pretrained", "untrained")


class VideoSettings(FrozenModel):
    """The 2D and 3D video backbones. Weights are `pretrained`, `untrained` or a path.

    `precision` is stored with the features, but is in no cache key. `own` holds each plugin backbone's settings.
    """

    backbone_2d: Annotated[str, AfterValidator(make_absolute)] = "resnet152.tv_in1k"
    backbone_3d: str = "slowfast_r50"
    weights_2d: str = "pretrained"
    weights_3d: str = "pretrained"
    precision: Literal["auto", "float32"] = "auto"
    own: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("backbone_3d")
    @classmethod
    def _validate_backbone_3d(cls, name: str) -> str:
        families = [family for family in FAMILIES if family not in (SIGLIP, MEAN_COLOR)]
        if name != "none" and name not in families and not is_plugin(name):
            raise ValueError(f"must be none, one of {', '.join(families)}, or a class as {REFERENCE_FORMS}")
        return make_absolute(name)

    @model_validator(mode="after")
    def _require_backbone(self) -> Self:
        if not self.list_backbones():
            raise ValueError("backbone_2d and backbone_3d can't both be none; leave video out with `modalities`")
        return self

    def list_backbones(self) -> list[BackboneChoice]:
        """List the enabled backbones, with the 2D backbone first."""
        choices = (
            BackboneChoice(self.backbone_2d.removeprefix("timm/"), self.weights_2d),
            BackboneChoice(self.backbone_3d, self.weights_3d),
        )
        return [choice for choice in choices if choice.name != "none"]


# The default transcription model: the smallest Whisper that is robust to audience noise and is multilingual.
WHISPER = "openai/whisper-small"


class AudioSettings(FrozenModel):
    """The Whisper model whose encoder computes audio features: a Hugging Face name, `name@revision` or a directory."""

    encoder: str = "openai/whisper-base@e37978b90ca9030d5170a5c07aadb050351a65bb"
