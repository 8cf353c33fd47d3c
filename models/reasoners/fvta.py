"""FVTA-adapt: the focal visual-text attention of Liang et al. (2018), with personality as the query."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import BiLstm, Embedder, Reasoner, masked_max, masked_mean, masked_softmax, pool_lines
from phmr.models.settings import ModelSettings

_HIDDEN_SIZE = 50
# The focal attention mixes each line with this many neighbors on each side.
_WINDOW_RADIUS = 3


def _build_pair_features(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate the product and the squared difference of two tensors (..., H), and return (..., 2 * H)."""
    return torch.cat([first * second, (first - second) ** 2], dim=-1)


class FvtaAdapt(Reasoner):
    """Attention pooling within each stream and then across streams, weighted by similarity to the cast.

    Dimensions are as in `phmr.models.inputs`, and H is the output width of the BiLSTMs.
    """

    mixes_precision = True

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        width = 2 * _HIDDEN_SIZE
        self.embed = Embedder(sizes=sizes, width=settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.no_query = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        layers = {
            "text": BiLstm(input_size=settings.width, hidden_size=_HIDDEN_SIZE),
            "video": BiLstm(input_size=settings.width, hidden_size=_HIDDEN_SIZE),
            "neighbours": nn.Linear(2 * width, width),
            "correlation": nn.Linear(width, 1),
            "similarity": nn.Linear(2 * width, 1),
            "score": nn.Linear(5 * width, 1),
        }
        self.fusion = nn.ModuleDict(layers)

    def _mix_neighbors(self, lines: Tensor, line_mask: Tensor, query: Tensor) -> Tensor:
        """Mix each of `lines` (B, T, H) with its neighbors, conditioned on `query` (B, H), and return (B, T, H).

        `line_mask` (B, T) is True for valid lines.
        """
        padded = functional.pad(lines * line_mask[..., None], (0, 0, _WINDOW_RADIUS, _WINDOW_RADIUS))
        shifted = [padded[:, shift : shift + lines.shape[1]] for shift in range(2 * _WINDOW_RADIUS + 1)]
        neighbors = torch.stack(shifted, dim=2)  # (B, T, window, H)
        relations = self.fusion["neighbours"](_build_pair_features(lines[:, :, None], neighbors)) + query[:, None, None]
        return (self.fusion["correlation"](relations).tanh() * neighbors).sum(2)

    def _compute_similarity(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the learned similarity (..., 1), from -1 to 1, of two tensors that broadcast to (..., H)."""
        return self.fusion["similarity"](_build_pair_features(first, second)).tanh()

    def _summarize_context(self, batch: Batch, query: Tensor, query_mask: Tensor) -> Tensor:
        """Pool all streams to (B, 1, H). `query` is (B, P, H), and `query_mask` (B, P) is True for valid people."""
        stream_summaries = []
        stream_scores = []
        stream_masks = []
        for modality, steps in batch.streams.items():
            encoder = self.fusion["video" if modality in batch.dense else "text"]
            lines, line_mask = pool_lines(encoder, self.embed.stream(modality, batch), steps)
            lines = self._mix_neighbors(lines, line_mask, masked_mean(query, query_mask))
            similarity = self._compute_similarity(lines[:, :, None], query[:, None])  # (B, T, P, 1)
            line_scores = masked_max(similarity, query_mask[:, None].expand(similarity.shape[:3]))
            line_weights = masked_softmax(line_scores[..., 0], line_mask)
            stream_summaries.append((line_weights[..., None] * lines).sum(1))
            stream_scores.append(masked_max(line_scores, line_mask)[..., 0])
            stream_masks.append(line_mask.any(1))
        stream_weights = masked_softmax(torch.stack(stream_scores, 1), torch.stack(stream_masks, 1))
        return (stream_weights[..., None] * torch.stack(stream_summaries, 1)).sum(1, keepdim=True)

    def score(self, batch: Batch) -> Tensor:
        """Score each option against the context summary and the cast, and return (B, K)."""
        assert batch.options
        text_encoder = self.fusion["text"]
        option_states = text_encoder(self.embed.options(batch.options), batch.options.mask)
        options = masked_max(option_states, batch.options.mask)  # (B, K, H)
        if batch.people:
            query_mask = batch.people.mask[..., 0]
            query = text_encoder(self.embed.people(batch.people), query_mask)
        else:
            query_mask = batch.options.mask.new_ones(len(options), 1)
            query = self.no_query.expand(len(options), -1, -1)
        summary = self._summarize_context(batch, query, query_mask)
        query_weights = masked_softmax(self._compute_similarity(summary, query)[..., 0], query_mask)
        pooled_query = (query_weights[..., None] * query).sum(1, keepdim=True).expand_as(options)
        summary = summary.expand_as(options)
        fused = torch.cat([pooled_query, summary, options, summary * options, pooled_query * options], dim=-1)
        return self.fusion["score"](self.dropout(fused))[..., 0]
