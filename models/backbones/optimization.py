"""Selects the fastest variant of a backbone that reproduces its float32 features."""

import copy

import torch

from phmr.core.devices import disable_tf32
from phmr.models.backbones.base import SIDE, Backbone, create_probe_pixels

_MIN_COSINE_SIMILARITY = 0.9995
_PROBE_SIDE = 128


@torch.no_grad()
@disable_tf32()
def optimize_backbone(backbone: Backbone, device: torch.device, dtype: torch.dtype) -> Backbone:
    """Return a copy of `backbone` that is optimized for `dtype`, or `backbone` itself if no variant is accurate.

    Rounding error depends on the weights, so each variant is compared with float32 on fixed probe frames.
    """
    backbone = backbone.to(device)
    pixels = create_probe_pixels(1, len(backbone.frames), SIDE if backbone.fixed_size else _PROBE_SIDE).to(device)
    reference = backbone(pixels)
    for precision, keep_stem_float32 in dict.fromkeys([(dtype, False), (dtype, True), (torch.float32, True)]):
        candidate = copy.deepcopy(backbone)
        candidate.optimize_for_inference(precision, keep_stem_float32)
        if torch.cosine_similarity(candidate(pixels), reference).min() >= _MIN_COSINE_SIMILARITY:
            return candidate
    return backbone
