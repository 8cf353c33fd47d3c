"""Audio features from Whisper's encoder. Each window is encoded separately, so no row depends on audio outside it."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

from phmr.core.devices import resolve_devices
from phmr.features.audio import SAMPLE_RATE, decode_audio
from phmr.features.extractor_protocol import ClipFailure, ClipJob, FeatureRow
from phmr.features.video.probe import ToolError, VideoError, probe_video
from phmr.models.pretrained_loading import load_whisper
from phmr.store.recipe import WINDOW

_SAMPLES_PER_WINDOW = round(WINDOW * SAMPLE_RATE)
# The encoder has one position per 20 ms, or 320 samples.
_POSITIONS_PER_WINDOW = _SAMPLES_PER_WINDOW // 320
# Every batch is padded to this size, because rounding may depend on the batch shape.
_BATCH_SIZE = 8


class AudioExtractor:
    """An `Extractor` whose row concatenates the mean-pooled middle and last layers of the encoder `model_name`.

    The middle layer retains more of noises and voices, and the last more of the words. A silent window is all zeros.
    """

    def __init__(self, model_name: str, device: str) -> None:
        self.device = resolve_devices(device)[0]
        model = load_whisper(transformers.WhisperModel, model_name, "--set audio.encoder=", dtype=torch.float32)
        self.encoder = model.encoder.to(self.device).eval()
        # Whisper pads every input to 30 s, which would take 20 times as long.
        position_embeddings = self.encoder.embed_positions.weight[:_POSITIONS_PER_WINDOW]
        self.encoder.embed_positions = nn.Embedding.from_pretrained(position_embeddings)
        self.encoder.config.max_source_positions = _POSITIONS_PER_WINDOW
        self.mel_extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)

    def get_precision(self, backbone_index: int) -> str:
        """Return the name of the dtype that the encoder computes in."""
        return "float32"

    def run(self, jobs: Sequence[ClipJob]) -> Generator[FeatureRow | ClipFailure]:
        """Yield the requested rows of each job, or its failure."""
        for job in jobs:
            try:
                probe = probe_video(job.path, job.frame_rate)
                windows = decode_audio(job.path, probe).reshape(-1, _SAMPLES_PER_WINDOW)
            except (VideoError, OSError) as error:
                yield ClipFailure(job, str(error), is_retryable=isinstance(error, ToolError | OSError))
                continue
            for start in range(job.requested[0], len(windows), _BATCH_SIZE):
                features = self._encode_windows(windows[start : start + _BATCH_SIZE])
                for window_index, values in enumerate(features, start):
                    yield FeatureRow(job, 0, window_index, len(windows), probe.duration, values)

    @torch.inference_mode()
    def _encode_windows(self, windows: np.ndarray) -> np.ndarray:
        """Encode int16 `windows` of shape (N, samples) as float16 features of shape (N, 2 * d_model)."""
        if not windows.any():
            return np.zeros((len(windows), 2 * self.encoder.config.d_model), np.float16)
        waveforms = np.pad(windows / np.float32(1 << 15), ((0, _BATCH_SIZE - len(windows)), (0, 0)))
        spectrograms = self.mel_extractor(
            waveforms, sampling_rate=SAMPLE_RATE, max_length=_SAMPLES_PER_WINDOW, return_tensors="pt"
        ).input_features
        hidden_states = self.encoder(spectrograms.to(self.device), output_hidden_states=True).hidden_states
        layers = (hidden_states[len(hidden_states) // 2], hidden_states[-1])
        # The two layers differ in scale, so each is normalized separately.
        pooled = [functional.layer_norm(layer.mean(1), layer.shape[2:]) for layer in layers]
        features = torch.cat(pooled, 1)[: len(windows)].half().cpu().numpy()
        has_audio = windows.any(1, keepdims=True)
        return features * has_audio
