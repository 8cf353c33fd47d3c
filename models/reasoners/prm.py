"""The Personality-aware Reasoning Model (section 5.1 of the paper).

Read literally, equation 5 replaces the context by a mixture of personality vectors, so every attention block here has
a residual connection. Dimensions are as in `phmr.models.inputs`, and D is the model width.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from phmr.corpus.modalities import Modality
from phmr.models.attention import AnswerAttention, CastAttention
from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import Embedder, Reasoner
from phmr.models.settings import ModelSettings


class Prm(Reasoner):
    """Each modality's context attends to the cast, and the options attend to the result. Scores sum over modalities."""

    mixes_precision = True

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.embed = Embedder(sizes=sizes, width=settings.width)
        self.among_people = CastAttention(width=settings.width, heads=settings.heads)
        self.fusion = nn.ModuleDict()
        for modality in sizes.modalities:
            layers = {
                "personality": CastAttention(width=settings.width, heads=settings.heads),
                "answer": AnswerAttention(width=settings.width, heads=settings.heads, dropout=settings.dropout),
                "score": nn.Linear(settings.width, 1),
            }
            self.fusion[modality] = nn.ModuleDict(layers)

    def _encode_cast(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        """Return the cast after and before self-attention (B, 2 * P, D) and its mask, or None without personality."""
        if not batch.people:
            return None
        people = self.embed.people(batch.people)
        mask = batch.people.mask[..., 0]
        return torch.cat([self.among_people(people, people, mask), people], dim=1), mask.repeat(1, 2)

    def _encode_contexts(self, batch: Batch) -> Iterator[tuple[Modality, Any, Tensor, Tensor]]:
        """Yield each modality, its layers, its context X_P (B, T, D) and the mask (B, T) (equations 4 and 5)."""
        cast = self._encode_cast(batch)
        for modality, steps in batch.streams.items():
            layers: Any = self.fusion[modality]
            context = self.embed.stream(modality, batch)
            if cast:
                context = layers["personality"](context, *cast)
            yield modality, layers, context, steps.mask

    def _embed_options(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the merged option tokens (B, N, D), and the weights (B, K, N) that average each option's tokens."""
        assert batch.options and batch.merged
        option_indices = torch.arange(batch.options.mask.shape[1], device=batch.merged.line.device)
        membership = (batch.merged.line[:, None] >> option_indices[:, None]) & 1
        return self.embed.options(batch.merged), membership / membership.sum(-1, keepdim=True).clamp(min=1)

    def score(self, batch: Batch) -> Tensor:
        """Return option scores (B, K) (equations 6 and 7). Each context is encoded once for all options."""
        tokens, pooling_weights = self._embed_options(batch)
        scores = []
        for _, layers, context, mask in self._encode_contexts(batch):
            options = layers["answer"](tokens, context, mask, pooling_weights)  # (B, K, D)
            scores.append(layers["score"](options)[..., 0])
        return torch.stack(scores).sum(0)

    def compute_attention(self, batch: Batch) -> dict[Modality, Tensor]:
        """Return each stream's attention weights (B, K, T), averaged over heads and over each option's tokens."""
        tokens, pooling_weights = self._embed_options(batch)
        return {
            modality: pooling_weights @ layers["answer"].compute_weights(tokens, context, mask)
            for modality, layers, context, mask in self._encode_contexts(batch)
        }
