"""The part of a workspace that extraction and training jobs need: its directory, stores and model settings."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from phmr.core.plugins import PluginReference, parse_references
from phmr.core.settings import COMMA_SEPARATED, FrozenModel
from phmr.features.settings import AudioSettings, VideoSettings
from phmr.models.settings import ModelSettings
from phmr.store.features import FeatureStore
from phmr.store.registry import Registry
from phmr.store.results import ResultStore

StageName = Literal["features", "read", "audit", "tokenizer", "personality", "types", "train", "bundle", "report"]
# The stages to force along with each stage. Their cache keys depend on its inputs, not on its recomputed output.
_DOWNSTREAM_STAGES = {
    "audit": ("report",),
    "personality": ("types", "train", "report"),
    "types": ("train", "report"),
    "train": ("report",),
}


class RuntimeSettings(FrozenModel):
    """The settings that select models, and those that select where work runs, which are in no cache key.

    `force` lists stages to recompute even if their results are cached. `code` lists plugins that a saved model may
    import, in addition to those that the other settings reference. With `anonymize`, a reasoner that reads
    examples gets pseudonyms in every condition, and in a saved model's predictions.
    """

    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    model: ModelSettings = ModelSettings()
    anonymize: bool = False
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    store: str | None = None
    force: Annotated[tuple[StageName, ...], COMMA_SEPARATED] = ()
    code: Annotated[tuple[str, ...], COMMA_SEPARATED] = ()

    def list_plugins(self) -> list[PluginReference]:
        """List every plugin that these settings reference."""
        backbone_names = [choice.name for choice in self.video.list_backbones()]
        return parse_references([self.model.reasoner, self.model.predictor, *backbone_names, *self.code])


class Runtime(FrozenModel):
    """A workspace's directory and settings. It is small enough to be passed to every task.

    With `skip_text_cache`, the outputs of frozen text models are not cached. It suits a few texts that do not recur.
    `audio_encoder_key` is a saved model's key for its audio encoder, which in older bundles may name a branch.
    """

    root: Path
    settings: RuntimeSettings
    skip_text_cache: bool = False
    audio_encoder_key: str | None = None

    @property
    def results(self) -> ResultStore:
        """The cache of stage outputs, in which forced stages and their downstream stages count as missing."""
        forced_stages = set[str](self.settings.force)
        for stage in self.settings.force:
            forced_stages.update(_DOWNSTREAM_STAGES.get(stage, ()))
        return ResultStore(self.root, frozenset(forced_stages))

    @property
    def registry(self) -> Registry:
        """The registry of saved models."""
        return Registry(self.results)

    @property
    def llm_cache_directory(self) -> Path:
        """The directory of the `llm` reasoner's cached likelihoods and replies."""
        return self.root / "llm"

    def open_store(self) -> FeatureStore:
        """Open the feature store, which `settings.store` may locate outside the workspace."""
        url = (self.settings.store or str(self.root / "store")).removeprefix("file://")
        return FeatureStore(url if "://" in url else str(Path(url).absolute()))
