"""SigLIP 2, applied to a window's middle frame. Its image and text embeddings share one space."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from phmr.core.onednn import pack_linear_layers
from phmr.models.backbones.base import FRAMES, SharedSpaceBackbone, use_seed
from phmr.models.pretrained_loading import load_pretrained, require_directory

# `pretrained` is part of the feature key, so it must mean the same weights after the repository is updated.
_REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_OPTION = "--set video.weights_2d="


class SigLip(SharedSpaceBackbone):
    """SigLIP's image encoder. Its text encoder is three times as large, and is loaded only on demand."""

    frames = (FRAMES // 2,)
    crop = False
    fixed_size = True
    # In a larger CPU batch, the pooling head copies its weights for each frame, which doubles the time.
    cpu_batch = 1
    gpu_batch = 128

    def __init__(self, *, network: Any, source: str) -> None:
        super().__init__(mean=[0.5] * 3, std=[0.5] * 3)
        self.network = network
        self.source = source
        self.width = network.config.hidden_size

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode `pixels` (B, 1, H, W, 3) as L2-normalized features (B, width).

        Frames are resized to a square without cropping, as in SigLIP's training.
        """
        images = self.scaled(pixels[:, 0]).permute(0, 3, 1, 2)
        images = functional.interpolate(images, self.network.config.image_size, mode="bilinear", antialias=True)
        with self.use_autocast():
            pooled = self.network(images).pooler_output
        return functional.normalize(pooled.float(), dim=1)

    def optimize_for_inference(self, dtype: torch.dtype, keep_stem_float32: bool) -> None:
        """Run the linear layers in `dtype`. The residual stream stays in float32."""
        self.dtype = dtype
        pack_linear_layers(self.network, dtype)

    def load_text_encoder(self, dtype: torch.dtype) -> None:
        """Load the tokenizer and the text encoder, whose linear layers run in `dtype`."""
        self.dtype = dtype
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, self.source, _OPTION)
        self.text_network = load_pretrained(transformers.SiglipTextModel, self.source, _OPTION).to(self.mean.device)
        pack_linear_layers(self.text_network, dtype)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Embed `texts` lower-cased and padded to a fixed length, as in training: SigLIP pools the last position."""
        length = self.text_network.config.max_position_embeddings
        padding_options = {"padding": "max_length", "truncation": True, "max_length": length}
        ids = self.tokenizer([text.lower() for text in texts], return_tensors="pt", **padding_options)["input_ids"]
        with self.use_autocast():
            return functional.normalize(self.text_network(ids.to(self.mean.device)).pooler_output.float(), dim=1)


def build(name: str, weights: str) -> SigLip:
    """Create SigLIP with `weights`: `pretrained`, `untrained` or a directory in Hugging Face's layout."""
    if weights == "untrained":
        with use_seed(0):
            return SigLip(network=transformers.SiglipVisionModel(transformers.SiglipVisionConfig()), source=name)
    source = f"{name}@{_REVISION}" if weights == "pretrained" else require_directory(weights, _OPTION)
    return SigLip(network=load_pretrained(transformers.SiglipVisionModel, source, _OPTION), source=source)
