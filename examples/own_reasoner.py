"""A custom reasoner: the dot product of each option's mean embedding with the pooled context and personality.

phmr models check examples/own_reasoner.py:MeanMatch
phmr study show --tables 4 --set study.models=prm,examples/own_reasoner.py:MeanMatch
"""

import torch
from pydantic import BaseModel

import phmr


class MeanMatch(phmr.Reasoner):
    label = "Mean match"

    class Settings(BaseModel):
        width: int = 32

    def __init__(self, *, settings: Settings, sizes: phmr.Sizes) -> None:
        super().__init__()
        self.embed = phmr.Embedder(sizes=sizes, width=settings.width)
        inputs = (*sizes.modalities, "person")
        self.fusion = torch.nn.ModuleDict({name: torch.nn.Linear(settings.width, settings.width) for name in inputs})

    def score(self, batch: phmr.Batch) -> torch.Tensor:
        """Return (B, K) logits, for B questions with K options. D is the width, and P the number of people."""
        assert batch.options
        options = phmr.masked_mean(self.embed.options(batch.options), batch.options.mask)  # (B, K, D)
        query = torch.zeros_like(options[:, 0])  # (B, D)
        for modality, steps in batch.streams.items():
            context = phmr.masked_mean(self.embed.stream(modality, batch), steps.mask)  # (B, D)
            query = query + self.fusion[modality](context)
        if batch.people:
            is_subject = batch.people.mark[..., 0] == 1  # (B, P)
            subject = phmr.masked_mean(self.embed.people(batch.people), is_subject)  # (B, D)
            query = query + self.fusion["person"](subject)
        return (options * query[:, None]).sum(-1) / options.shape[-1] ** 0.5
