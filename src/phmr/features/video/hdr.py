"""Tone mapping from HDR (PQ and HLG) to the SDR range that the backbones were trained on."""

import functools

import numpy as np

_PQ_TRANSFER = "smpte2084"
_HLG_TRANSFER = "arib-std-b67"
HDR_TRANSFERS = (_PQ_TRANSFER, _HLG_TRANSFER)
# BT.2408: diffuse white is 203 nits, and HLG is graded on a 1,000-nit display.
_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_PQ_PEAK_NITS = 10_000
# Luminance below this fraction of white is unchanged. Highlights are compressed into the remaining range.
_KNEE = 0.6
_DISPLAY_GAMMA = 2.4
_MAX_CODE_VALUE = 65535
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def apply_tone_mapping(frame: np.ndarray, transfer: str, is_bt2020: bool) -> np.ndarray:
    """Convert an (H, W, 3) uint16 RGB `frame`, encoded with the HDR `transfer` function, to uint8 SDR.

    With `is_bt2020`, also convert its primaries from BT.2020 to BT.709.
    """
    linear = _build_linearization_table(transfer)[frame]
    if transfer != _PQ_TRANSFER:
        # HLG's OOTF, from scene light to display light.
        linear *= (linear @ _BT2020_LUMA)[..., None] ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS)
    if is_bt2020:
        linear = np.maximum(linear @ _BT2020_TO_BT709.T, 0)
    # The brightest channel sets the gain of all three, which preserves the hue.
    peak = np.maximum(np.maximum(linear[..., 0], linear[..., 1]), np.maximum(linear[..., 2], _KNEE))
    compressed_peak = _KNEE + (1 - _KNEE) * (peak - _KNEE) / (peak + 1 - 2 * _KNEE)
    linear *= (compressed_peak / peak)[..., None]
    return (linear ** (1 / _DISPLAY_GAMMA) * 255 + 0.5).astype(np.uint8)


@functools.cache
def _build_linearization_table(transfer: str) -> np.ndarray:
    """Map each 16-bit code value to linear light (BT.2100): for PQ relative to white, for HLG scene light in [0, 1]."""
    signal = np.arange(_MAX_CODE_VALUE + 1) / _MAX_CODE_VALUE
    if transfer == _PQ_TRANSFER:
        root = signal ** (1 / 78.84375)
        peak_fraction = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return (peak_fraction * _PQ_PEAK_NITS / _WHITE_NITS).astype(np.float32)
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, highlights).astype(np.float32)
