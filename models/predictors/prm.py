"""The paper's personality predictor."""

from typing import Any

import torch
from torch import Tensor, nn

from phmr.corpus.traits import build_type_matrix
from phmr.models.attention import AnswerAttention
from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import Embedder, Predictor
from phmr.models.settings import ModelSettings


class PrmPredictor(Predictor):
    """PRM's architecture, with one learned query per trait axis instead of the options (equation 9)."""

    type_letters: Tensor

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.register_buffer("type_letters", torch.tensor(build_type_matrix(sizes.traits)).float(), persistent=False)
        self.embed = Embedder(sizes=sizes, width=settings.width)
        self.axes = nn.Parameter(torch.randn(1, sizes.traits, settings.width))
        self.fusion = nn.ModuleDict()
        for modality in sizes.modalities:
            attention = AnswerAttention(width=settings.width, heads=settings.heads, dropout=settings.dropout)
            score_layer = nn.Linear(settings.width, sizes.traits)
            self.fusion[modality] = nn.ModuleDict({"answer": attention, "score": score_layer})

    def forward(self, batch: Batch) -> Tensor:
        """Return type logits (B, 2 ** A) from `batch.streams` (B, T), whose masks are True for valid steps."""
        logits = []
        for modality, steps in batch.streams.items():
            layers: Any = self.fusion[modality]
            queries = self.axes.expand(len(steps.mask), -1, -1)
            uniform_weights = torch.full_like(queries[:, None, :, 0], 1 / queries.shape[1])
            pooled = layers["answer"](queries, self.embed.stream(modality, batch), steps.mask, uniform_weights)
            logits.append(layers["score"](pooled[:, 0]))
        # Independent per-axis sigmoids equal a softmax over types, where a type's logit sums its axes' logits.
        return torch.stack(logits).sum(0) @ self.type_letters.T
