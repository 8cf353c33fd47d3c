"""X-CLIP, whose video and text embeddings share one space."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from phmr.core.onednn import pack_linear_layers
from phmr.models.backbones.base import FRAMES, Backbone, SharedSpaceBackbone, use_seed
from phmr.models.pretrained_loading import load_pretrained, require_directory

# `pretrained` is part of the feature key, so it must mean the same weights after the repository is updated.
_REVISION = "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963"
_OPTION = "--set video.weights_3d="


class XClip(SharedSpaceBackbone):
    """X-CLIP's video and text encoders."""

    frames = tuple(range(2, FRAMES, 4))
    crop = True
    fixed_size = True

    def __init__(self, *, network: Any, source: str) -> None:
        super().__init__(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
        self.network = network
        self.source = source
        self.width = network.config.projection_dim

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (B, 8, 224, 224, 3) as L2-normalized features (B, width)."""
        with self.use_autocast():
            pooled = self.network.get_video_features(self.scaled(pixels).permute(0, 1, 4, 2, 3)).pooler_output
        return functional.normalize(pooled.float(), dim=1)

    def optimize_for_inference(self, dtype: torch.dtype, keep_stem_float32: bool) -> None:
        """Run the video encoder's linear layers in `dtype`. The residual stream stays in float32."""
        self.dtype = dtype
        pack_linear_layers(self.network.vision_model, dtype)

    def load_text_encoder(self, dtype: torch.dtype) -> None:
        """Load the tokenizer. The text encoder is small, so it stays in float32 whatever `dtype` is."""
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, self.source, _OPTION)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts` as (texts, width). X-CLIP pools each text's last token."""
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return functional.normalize(self.network.get_text_features(**tokens.to(self.mean.device)).pooler_output, dim=1)


def build(name: str, weights: str) -> Backbone:
    """Create X-CLIP with `weights`: `pretrained`, `untrained` or a directory in Hugging Face's layout."""
    if weights == "untrained":
        with use_seed(0):
            return XClip(network=transformers.XCLIPModel(transformers.XCLIPConfig()), source=name)
    source = f"{name}@{_REVISION}" if weights == "pretrained" else require_directory(weights, _OPTION)
    return XClip(network=load_pretrained(transformers.XCLIPModel, source, _OPTION), source=source)
