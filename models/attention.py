"""Residual multi-head attention blocks.

Dimensions are as in `phmr.models.inputs`. D is the model width and H the number of heads.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from phmr.models.layers import masked_softmax


class _Attention(nn.Module):
    """Projections of an attention block. `nothing` is a learned null token, so an empty context still has one key."""

    def __init__(self, *, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.nothing = nn.Parameter(torch.zeros(1, 1, width))
        self.norm = nn.LayerNorm(width)

    def _project_context(self, context: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Prepend the null token, and return keys and values (B, H, 1 + T, D / H) and their mask (B, 1 + T)."""
        context = torch.cat([self.nothing.expand(len(context), -1, -1), context], dim=1)
        keys, values = self.key_value(context).unflatten(-1, (2, self.heads, -1)).unbind(2)
        return keys.transpose(1, 2), values.transpose(1, 2), functional.pad(mask, (1, 0), value=True)


class CastAttention(_Attention):
    """`norm(x + attention(x, context))` for a short context, such as the cast of a question.

    The query and output projections are folded into the few keys and values, rather than applied to every step of `x`.
    """

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """Attend from `x` (B, T, D) to `context` (B, P, D), and return (B, T, D).

        `mask` (B, P) is True for valid context items and False for padding.
        """
        keys, values, key_mask = self._project_context(context, mask)
        keys = keys * keys.shape[-1] ** -0.5
        head_shape = (self.heads, -1)
        folded_keys = keys @ self.query.weight.unflatten(0, head_shape)  # (B, H, 1 + P, D)
        score_bias = (keys * self.query.bias.view(self.heads, 1, -1)).sum(-1)
        score_bias = score_bias.masked_fill(~key_mask[:, None], -torch.inf)
        # Each head's attention weights sum to 1, so each head can add 1 / H of the output bias.
        folded_values = values @ self.out.weight.T.unflatten(0, head_shape) + self.out.bias / self.heads
        scores = torch.baddbmm(score_bias.flatten(1)[..., None], folded_keys.flatten(1, 2), x.mT)  # (B, H * (1 + P), T)
        weights = scores.unflatten(1, head_shape).softmax(2).flatten(1, 2)
        return self.norm(torch.baddbmm(x, weights.mT, folded_values.flatten(1, 2)))


class AnswerAttention(_Attention):
    """Residual cross-attention and a residual feed-forward layer, followed by weighted mean pooling of the queries."""

    def __init__(self, *, width: int, heads: int, dropout: float) -> None:
        super().__init__(width=width, heads=heads)
        self.dropout = nn.Dropout(dropout)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def _project_queries(self, x: Tensor) -> Tensor:
        """Project `x` (B, N, D) to queries (B, H, N, D / H)."""
        return self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor, pooling_weights: Tensor) -> Tensor:
        """Attend from `x` (B, N, D) to `context` (B, T, D), and pool the result to (B, K, D).

        `mask` (B, T) is True for valid steps and False for padding. `pooling_weights` (B, K, N) sums to 1 over N.
        """
        keys, values, key_mask = self._project_context(context, mask)
        queries = self._project_queries(x).float()
        keys = keys.float()
        values = values.float()
        with torch.autocast("cpu", enabled=False):  # The backward pass is five times slower in bfloat16.
            attended = functional.scaled_dot_product_attention(queries, keys, values, key_mask[:, None, None])
        x = self.norm(x + self.dropout(self.out(attended.transpose(1, 2).flatten(2))))
        up_projection, activation, down_projection = self.feed_forward
        # The down projection is linear, so it is applied after pooling, to K vectors instead of N.
        return pooling_weights @ x + down_projection(pooling_weights @ activation(up_projection(x)))

    def compute_weights(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """Return the attention weights (B, N, T), averaged over heads. The arguments are as in `forward`."""
        keys, _, key_mask = self._project_context(context, mask)
        scores = self._project_queries(x) @ keys.mT / keys.shape[-1] ** 0.5
        return masked_softmax(scores, key_mask[:, None, None]).mean(1)[..., 1:]
