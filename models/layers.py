"""Base classes, layers and masked reductions that the networks share.

Dimensions are as in `phmr.models.inputs`, and D is the model width.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from phmr.corpus.modalities import Modality
from phmr.models.inputs import MARKS, POSITIONS, TIMES, Batch, People, Sizes, Steps
from phmr.models.spec import Reads

# A block of option features at least this wide is an embedding. A narrower one is a list of scalar features.
_MIN_EMBEDDING_WIDTH = 32
# Features with a smaller standard deviation are constant, and are standardized to 0.
_MIN_STD = 1e-5
# Scales projected dense rows to the magnitude of the time embeddings, which they would otherwise dominate.
_DENSE_SCALE = 0.05
# Finite, so that a fully masked row gives no NaN, and within the range of float16.
_MASK_FILL_VALUE = -1e4


class Network(nn.Module):
    """The interface of the training loop. Parameters under the `fusion` attribute use the higher learning rate.

    A custom class may set `label`, its name in tables, and `reads`, its input encoding. Built-in classes declare both
    in a `ModelSpec`. With `mixes_precision`, the network trains under autocast on a CPU that supports bfloat16.
    Gradients are clipped to `max_gradient_norm`, if it is set. A network with no trainable parameters is not trained.
    """

    label: ClassVar[str] = ""
    reads: ClassVar[Reads] = "tokens"
    mixes_precision: ClassVar[bool] = False
    max_gradient_norm: ClassVar[float | None] = None
    inference_batch_size: int | None = None
    fusion: nn.ModuleDict
    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))

    @property
    def is_trainable(self) -> bool:
        """Whether any parameter requires a gradient."""
        return any(parameter.requires_grad for parameter in self.parameters())

    def forward(self, batch: Batch) -> Tensor:
        """Return logits (B, classes). Every mask in `batch` is True for valid items and False for padding."""
        raise NotImplementedError

    def adapt(self, batch: Batch) -> None:
        """Fit non-gradient state before training. `batch` has option features from the training split."""

    def fit_before_training(self, batch: Batch, targets: Tensor) -> None:
        """Call `adapt`. Override this method instead if fitting needs the training split's `targets`."""
        self.adapt(batch)

    def anchor_regularization(self) -> None:
        """Regularize towards the current weights instead of zero. Called after loading another model's weights."""

    def compute_regularization(self) -> Tensor | float:
        """Return the regularization term of the training loss."""
        return 0

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy. `targets` are gold answer indices (B,) or type probabilities (B, 2 ** A)."""
        return functional.cross_entropy(logits, targets)

    def compute_selection_metric(self, logits: Tensor, targets: Tensor) -> float:
        """Return the dev metric for early stopping. Higher is better."""
        return -self.compute_loss(logits, targets).item()

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Apply a softmax to `logits` at the fitted temperature. A row that is all -inf gives zeros."""
        is_unanswered = logits.isneginf().all(-1, keepdim=True)
        return (logits / self.temperature.item()).softmax(-1).masked_fill(is_unanswered, 0)


class Reasoner(Network):
    """The base class of networks that score a question's options."""

    def score(self, batch: Batch) -> Tensor:
        """Return option scores (B, K). A padding option may have any finite score."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        """Return logits (B, K), which are -inf for padding options.

        `batch.options.mask` (B, K, L) is True for valid tokens. A padding option has none.
        """
        assert batch.options
        return self.score(batch).masked_fill(~batch.options.mask.any(-1), -torch.inf)

    def pop_notes(self) -> list[str]:
        """Return and clear the warnings about the questions scored so far."""
        return []

    def compute_attention(self, batch: Batch) -> dict[Modality, Tensor]:
        """Return each stream's option-to-step attention weights (B, K, T), or {} if the network has none."""
        return {}

    def compute_selection_metric(self, logits: Tensor, targets: Tensor) -> float:
        """Return the accuracy, with the loss as a tie-breaker."""
        accuracy = (logits.argmax(1) == targets).float().mean().item()
        return accuracy - 1e-6 * self.compute_loss(logits, targets).item()


class Predictor(Network):
    """The base class of personality predictors. `forward` returns logits (B, 2 ** A) in `TraitScheme.types` order."""


def _create_embedding(row_count: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(row_count, width)
    nn.init.normal_(embedding.weight, std=0.02)
    return embedding


class Embedder(nn.Module):
    """Token embeddings (the paper's E), dense-modality projections, and position, time and mark embeddings."""

    def __init__(self, *, sizes: Sizes, width: int) -> None:
        super().__init__()
        self.tokens = _create_embedding(sizes.vocabulary, width)
        self.positions = _create_embedding(POSITIONS, width)
        self.times = _create_embedding(TIMES, width)
        self.targets = _create_embedding(2, width)
        self.matches = _create_embedding(MARKS, width)
        for modality, feature_width in sizes.dense.items():
            self.add_module(modality, nn.Linear(feature_width, width))
        self.traits = None if sizes.has_type_tokens else _create_embedding(sizes.traits, width)
        self.norm = nn.LayerNorm(width)

    def stream(self, modality: Modality, batch: Batch) -> Tensor:
        """Embed the steps (B, T) of `modality` as (B, T, D)."""
        steps = batch.streams[modality]
        if modality not in batch.dense:
            # One lookup in a table of position + time sums is faster than two lookups, in the backward pass too.
            joint_table = (self.positions.weight[:, None] + self.times.weight).flatten(0, 1)
            joint_indices = steps.position * TIMES + steps.time
            return self.norm(self.tokens(steps.value) + functional.embedding(joint_indices, joint_table))
        rows = batch.dense[modality]
        weight, bias = self.get_submodule(modality).parameters()
        projected = functional.linear(rows, weight.to(rows.dtype)).float() + bias
        return self.norm(self.times(steps.time) + projected * (_DENSE_SCALE * steps.mask[..., None]))

    def options(self, steps: Steps) -> Tensor:
        """Embed option tokens as (B, K, L, D), or merged ones as (B, N, D). The option's index is not encoded."""
        # Positions past the table reuse its vectors with their dimensions reversed, so they need no further weights.
        table = torch.cat([self.positions.weight, self.positions.weight.flip(1)])
        positions = functional.embedding(steps.position, table)
        return self.norm(self.tokens(steps.value) + positions + self.matches(steps.mark))

    def people(self, people: People) -> Tensor:
        """Embed each person's tag and personality as one vector, and return (B, P, D)."""
        embeddings = self.tokens(people.value).sum(2) + self.targets(people.mark[..., 0])
        if self.traits is not None:
            embeddings = embeddings + people.traits @ self.traits.weight
        return self.norm(embeddings)


class Standardizer(nn.Module):
    """Concatenates and standardizes blocks of option features.

    A scalar feature is scaled to a standard deviation of 0.5, and an embedding to an RMS norm of `vector_norm`.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, *, widths: Sequence[int], vector_norm: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(sum(widths)))
        self.register_buffer("scale", torch.ones(sum(widths)))
        target_stds = []
        for width in widths:
            target_std = 0.5 if width < _MIN_EMBEDDING_WIDTH else vector_norm / width**0.5
            target_stds.append(torch.full((width,), target_std))
        self.spreads = torch.cat(target_stds)

    def fit(self, blocks: Sequence[Tensor]) -> None:
        """Estimate each feature's mean and scale from the training split's `blocks`."""
        features = torch.cat(list(blocks), -1).flatten(0, -2)
        std, self.mean = torch.std_mean(features, 0)
        self.scale = torch.where(std > _MIN_STD, self.spreads.to(std.device) / std, 0)

    def forward(self, blocks: Sequence[Tensor]) -> Tensor:
        """Standardize `blocks`, each of shape (B, K, width), and return (B, K, sum of widths)."""
        return (torch.cat(list(blocks), -1) - self.mean) * self.scale


class BiLstm(nn.Module):
    """A bidirectional LSTM as two LSTMs on padded input. Packed sequences are several times slower on a CPU."""

    def __init__(self, *, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.backwards = nn.LSTM(input_size, hidden_size, batch_first=True)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Encode `x` (..., T, input_size) as (..., T, 2 * hidden_size).

        `mask` (..., T) is True for valid steps, which must precede the padding.
        """
        sequences = x.flatten(0, -3)
        valid = mask.flatten(0, -2)
        sequence_count, step_count = valid.shape
        steps = torch.arange(step_count, device=x.device)
        reversed_steps = torch.where(valid, valid.sum(1, keepdim=True) - 1 - steps, steps)
        sequence_offsets = step_count * torch.arange(sequence_count, device=x.device)
        reversed_indices = (reversed_steps + sequence_offsets[:, None]).flatten()

        def reverse_valid_steps(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, reversed_indices).view(values.shape)

        forward_states, _ = self.forwards(sequences)
        backward_states, _ = self.backwards(reverse_valid_steps(sequences))
        states = torch.cat([forward_states, reverse_valid_steps(backward_states)], dim=-1)
        return states.view(*mask.shape, -1)


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Average `x` (..., T, D) over the steps where `mask` (..., T) is True. Return (..., D), 0 if there are none."""
    weights = mask / mask.sum(-1, keepdim=True).clamp(min=1)
    return (weights.unsqueeze(-1) * x).sum(-2)


def masked_max(x: Tensor, mask: Tensor) -> Tensor:
    """Max-pool `x` (..., T, D) over the steps where `mask` (..., T) is True. Return (..., D), 0 if there are none."""
    return x.masked_fill(~mask.unsqueeze(-1), _MASK_FILL_VALUE).max(-2).values * mask.any(-1, keepdim=True)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Apply a softmax along the last axis to the `scores` where `mask` is True. All other entries are 0."""
    return scores.masked_fill(~mask, _MASK_FILL_VALUE).softmax(-1) * mask


def pool_lines(encoder: nn.Module, x: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
    """Encode the embedded stream `x` (B, T, D) with `encoder`, and max-pool the steps of each line.

    Return the line vectors (B, lines, encoder width), and a mask (B, lines) that is True for valid lines.
    """
    batch_size, step_count = x.shape[:2]
    encoded = encoder(x, steps.mask).flatten(0, 1)
    line_count = int(steps.line.masked_fill(~steps.mask, 0).max()) + 1
    example_indices, step_indices = steps.mask.nonzero(as_tuple=True)
    line_indices = example_indices * line_count + steps.line[example_indices, step_indices]
    line_lengths = line_indices.bincount(minlength=batch_size * line_count)
    # Each line is a bag of rows of `encoded`. `embedding_bag` is five times faster than a scatter.
    row_indices = example_indices * step_count + step_indices
    pooled = functional.embedding_bag(row_indices, encoded, line_lengths.cumsum(0) - line_lengths, mode="max")
    return pooled.view(batch_size, line_count, -1), line_lengths.view(batch_size, line_count) > 0
