"""Encoded examples that stay on the device, so that building a batch takes only a few gather operations."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from phmr.corpus.modalities import Modality
from phmr.models.inputs import Batch, People, Steps

# The columns of `Ragged.steps` are the fields of `Steps`: value, position, time, mark and line.
STEP_COLUMN_COUNT = 5
# Examples are sorted by length within random buckets of this many batches.
BATCHES_PER_BUCKET = 32
# A CPU compiles a bfloat16 kernel for each new shape, which costs more time than the extra padding does.
_HALF_PRECISION_PAD_MULTIPLE = 8


@dataclass(frozen=True)
class Ragged:
    """Concatenated variable-length sequences.

    `steps` is (1 + total steps, `STEP_COLUMN_COUNT`), and its row 0 is padding. `starts` and `lengths` have one entry
    for each sequence. They stay on the CPU, so that computing a batch's shape needs no GPU synchronization.
    """

    steps: Tensor
    starts: Tensor
    lengths: Tensor

    @classmethod
    def from_sequences(cls, steps: np.ndarray, lengths: np.ndarray, device: torch.device) -> Ragged:
        """Build from concatenated `steps` and their `lengths`, which may have several axes: (examples, options)."""
        step_counts = torch.from_numpy(lengths.astype(np.int64))
        starts = (step_counts.flatten().cumsum(0) + 1).view(step_counts.shape) - step_counts
        padding_row = np.zeros((1, STEP_COLUMN_COUNT), np.int32)
        padded_steps = np.concatenate([padding_row, steps.reshape(-1, STEP_COLUMN_COUNT)], dtype=np.int32)
        return cls(torch.from_numpy(padded_steps).to(device), starts, step_counts)

    def merge_shared_tokens(self) -> Ragged:
        """Merge each example's sequences into one, and deduplicate the steps that they share.

        The `line` column becomes a bit mask of the sequences that contain the step. See `Batch.merged`.
        """
        example_count, sequence_count = self.lengths.shape
        flat_indices = np.arange(example_count * sequence_count).repeat(self.lengths.flatten().numpy())
        example_indices, sequence_indices = np.divmod(flat_indices, sequence_count)
        steps = self.steps[1:].cpu().numpy()
        columns = (example_indices, *steps.T)
        step_keys = np.ravel_multi_index(columns, [int(column.max()) + 1 for column in columns])
        _, unique_indices, inverse_indices = np.unique(step_keys, return_index=True, return_inverse=True)
        merged_steps = steps[unique_indices]
        merged_steps[:, -1] = np.bincount(inverse_indices, 1 << sequence_indices)
        lengths = np.bincount(example_indices[unique_indices], minlength=example_count)
        return Ragged.from_sequences(merged_steps, lengths, self.steps.device)

    def gather_steps(self, indices: Tensor, pad_multiple: int = 1) -> Steps:
        """Gather the sequences of the examples at `indices`, padded to a common multiple of `pad_multiple` steps."""
        lengths = self.lengths[indices][..., None]
        max_length = max(1, int(lengths.max()))
        step_indices = torch.arange(math.ceil(max_length / pad_multiple) * pad_multiple)
        rows = (self.starts[indices][..., None] + step_indices) * (step_indices < lengths)
        rows = rows.to(self.steps.device, non_blocking=self.steps.is_cuda)
        columns = self.steps.index_select(0, rows.flatten()).T.long()
        value, position, time, mark, line = columns.view(-1, *rows.shape)
        return Steps(value, position, time, mark, line, rows > 0)


@dataclass(frozen=True)
class Examples:
    """Encoded questions or speakers, with their training `targets`.

    `traits` is (examples, cast size, trait axes), aligned with `people`. `tables` holds each dense modality's
    (rows, width) float16 features, which may be memory-mapped. `evidence` holds the blocks of frozen features.
    """

    streams: dict[Modality, Ragged]
    device: torch.device
    targets: Tensor
    options: Ragged | None = None
    people: Ragged | None = None
    traits: Tensor | None = None
    tables: Mapping[Modality, Tensor] = field(default_factory=dict)
    evidence: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def merged(self) -> Ragged | None:
        """Each question's options as one sequence, with shared tokens deduplicated."""
        return self.options and self.options.merge_shared_tokens()

    def get_batch(self, indices: Tensor, dtype: torch.dtype = torch.float32) -> Batch:
        """Return the examples at `indices` as a padded batch, for a network that computes in `dtype`."""
        pad_multiple = 1 if dtype == torch.float32 else _HALF_PRECISION_PAD_MULTIPLE
        streams: dict[Modality, Steps] = {}
        for modality, sequences in self.streams.items():
            streams[modality] = sequences.gather_steps(indices, 1 if modality in self.tables else pad_multiple)
        dense_rows: dict[Modality, Tensor] = {}
        for modality, table in self.tables.items():
            if modality in streams:
                row_indices = streams[modality].value.to(table.device)
                rows = table.index_select(0, row_indices.flatten()).unflatten(0, row_indices.shape).to(self.device)
                # A CPU has no vectorized conversion from float16 directly to bfloat16.
                dense_rows[modality] = rows.float().to(dtype)
        options = self.options and self.options.gather_steps(indices)
        merged_options = self.merged and self.merged.gather_steps(indices, pad_multiple)
        frozen_features = tuple(block.index_select(0, indices).to(self.device) for block in self.evidence)
        return Batch(streams, options, merged_options, self._gather_people(indices), dense_rows, frozen_features)

    def _gather_people(self, indices: Tensor) -> People | None:
        """Gather the casts of the examples at `indices`, padded only to the largest of those casts."""
        people = self.people
        if people is None or self.traits is None:
            return None
        cast_size = max(1, int(people.lengths[indices].count_nonzero(1).max()))
        people = replace(people, starts=people.starts[:, :cast_size], lengths=people.lengths[:, :cast_size])
        return People(**vars(people.gather_steps(indices)), traits=self.traits[indices, :cast_size].to(self.device))

    def split_by_length(self, indices: Tensor, batch_size: int) -> list[Tensor]:
        """Split `indices` into batches whose examples have similar lengths in every stream and in their options."""
        if not self.streams:
            return list(indices.split(batch_size))
        lengths = [sequences.lengths for sequences in self.streams.values()]
        if self.merged:
            # An option's token passes through the layers of every stream.
            lengths.append(self.merged.lengths * len(self.streams))
        batches = _bisect_by_length(indices.numpy(), torch.stack(lengths).numpy(), batch_size)
        return [torch.from_numpy(batch) for batch in batches]

    def shuffle_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Return the example indices of each batch of one epoch, in random order."""
        buckets = torch.randperm(len(self)).split(batch_size * BATCHES_PER_BUCKET)
        batches = [batch for bucket in buckets for batch in self.split_by_length(bucket, batch_size)]
        return (batches[index] for index in torch.randperm(len(batches)).tolist())


def _bisect_by_length(indices: np.ndarray, lengths: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Sort `indices` by the row of `lengths` (streams, all examples) that varies most, and recurse on each half."""
    if len(indices) <= batch_size:
        return [indices]
    selected_lengths = lengths[:, indices]
    sort_keys = selected_lengths[selected_lengths.std(1).argmax()]
    sorted_indices = indices[sort_keys.argsort(kind="stable")]
    middle = math.ceil(len(indices) / batch_size) // 2 * batch_size
    return [
        *_bisect_by_length(sorted_indices[:middle], lengths, batch_size),
        *_bisect_by_length(sorted_indices[middle:], lengths, batch_size),
    ]
