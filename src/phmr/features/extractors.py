"""The registry of dense modalities that phmr can extract from a video file. Any other must be imported."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from phmr.core.hashing import hash_values
from phmr.features.extractor_protocol import Extractor
from phmr.features.identity import identify_backbones
from phmr.features.runtime import Runtime
from phmr.features.settings import AudioSettings
from phmr.features.text.model_identity import identify_text_model, pin_model_name
from phmr.features.verification import verify_model_once

# Part of the audio features' key. Increment it when audio decoding or the stored encoder output changes.
_AUDIO_VERSION = 1


@dataclass(frozen=True)
class Extractable:
    """How a modality is extracted.

    `identities(runtime, persist)` returns each backbone's key and label, and may write to the workspace if `persist`
    is true. `load(runtime, backbone_indices)` builds an extractor with those backbones.
    """

    identities: Callable[[Runtime, bool], list[tuple[str, str]]]
    load: Callable[[Runtime, Collection[int]], Extractor]


def _load_video_extractor(runtime: Runtime, backbone_indices: Collection[int]) -> Extractor:
    from phmr.features.video.extractor import VideoExtractor

    return VideoExtractor(runtime.settings.video, backbone_indices, runtime.settings.device)


def _identify_audio_encoder(runtime: Runtime, persist: bool) -> list[tuple[str, str]]:
    """Return the audio encoder's key and label. With `persist`, verify once that a non-default encoder loads."""
    name = runtime.settings.audio.encoder
    key = runtime.audio_encoder_key or identify_text_model(name, "--set audio.encoder=")
    if persist and name != AudioSettings().encoder:
        verify_model_once(runtime, ("audio", key), lambda: _load_audio_extractor(runtime, ()))
    label = f"Whisper (weights {key[:8]})" if Path(name).is_dir() else f"{name.partition('@')[0]} (pretrained)"
    return [(hash_values("audio", _AUDIO_VERSION, key), label)]


def _load_audio_extractor(runtime: Runtime, backbone_indices: Collection[int]) -> Extractor:
    from phmr.features.audio_encoder import AudioExtractor

    return AudioExtractor(pin_model_name(runtime.settings.audio.encoder), runtime.settings.device)


EXTRACTABLE = {
    "video": Extractable(identify_backbones, _load_video_extractor),
    "audio": Extractable(_identify_audio_encoder, _load_audio_extractor),
}
