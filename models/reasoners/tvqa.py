"""TVQA-adapt: the multi-stream model of Lei et al. (2018), with personality instead of the question.

After the first BiLSTM, a text stream is pooled to one step per line, as video has one per window. With one step per
token, the second BiLSTM, which runs once per option, would be about 12 times slower.

Dimensions are as in `phmr.models.inputs`, and H is the output width of the first BiLSTM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from phmr.core.devices import select_training_dtype
from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import BiLstm, Embedder, Reasoner, masked_softmax, pool_lines
from phmr.models.settings import ModelSettings

_FIRST_HIDDEN_SIZE = 150
_SECOND_HIDDEN_SIZE = 300
# The second BiLSTM reads the context, the attended cast, the attended option, and those two times the context.
_INPUT_BLOCK_COUNT = 5


def _apply_attention(queries: Tensor, keys: Tensor, key_mask: Tensor) -> Tensor:
    """Attend from `queries` (..., T, H) to the `keys` (..., N, H) where `key_mask` is True, and return (..., T, H)."""
    return masked_softmax(queries @ keys.mT, key_mask.unsqueeze(-2)) @ keys


class _MaxPooledBiLstm(BiLstm):
    """A BiLSTM that runs over a stream once per option, followed by max pooling over time.

    The recurrence is unrolled manually, to skip padding and to project the inputs that all options share only once.
    It trains in half precision where that is faster.
    """

    def encode_and_pool(self, shared_inputs: Tensor, option_inputs: Tensor, mask: Tensor) -> Tensor:
        """Encode `shared_inputs` (B, T, 3 * H) and `option_inputs` (B, K, T, 2 * H) as (B, K, 2 * hidden_size).

        `mask` (B, T) is True for valid steps, which must precede the padding. The LSTM input is five blocks of width
        H: blocks 0, 2 and 4 are `shared_inputs`, and blocks 1 and 3 are `option_inputs`.
        """
        dtype = select_training_dtype(option_inputs.device) if self.training else torch.float32
        batch_size, step_count = mask.shape
        lengths, order = mask.sum(1).sort(descending=True, stable=True)
        # As in a packed sequence: valid steps by time, then by descending length, so active sequences form a prefix.
        times, ranks = mask[order].T.nonzero(as_tuple=True)
        example_indices = order[ranks]
        active_counts = times.bincount().tolist()
        shared_inputs = shared_inputs.to(dtype).flatten(0, 1)
        option_inputs = option_inputs.to(dtype).transpose(1, 2).flatten(0, 1)
        pooled_states = []
        for lstm, step_indices in ((self.forwards, times), (self.backwards, lengths[ranks] - 1 - times)):
            input_weight, recurrent_weight, input_bias, recurrent_bias = (
                parameter.to(dtype) for parameter in lstm.parameters()
            )
            weight_blocks = input_weight.chunk(_INPUT_BLOCK_COUNT, 1)
            rows = example_indices * step_count + step_indices
            option_gates = functional.linear(option_inputs.index_select(0, rows), torch.cat(weight_blocks[1::2], 1))
            shared_gates = functional.linear(
                shared_inputs.index_select(0, rows), torch.cat(weight_blocks[::2], 1), input_bias + recurrent_bias
            )
            states = _unroll_lstm((option_gates + shared_gates[:, None]).split(active_counts), recurrent_weight)
            maxima = states.new_zeros(batch_size, *states.shape[1:])
            scatter_indices = example_indices[:, None, None].expand_as(states)
            pooled_states.append(maxima.scatter_reduce(0, scatter_indices, states, "amax", include_self=False))
        return torch.cat(pooled_states, -1)


def _unroll_lstm(projected_inputs: Sequence[Tensor], recurrent_weight: Tensor) -> Tensor:
    """Run an LSTM, and return the hidden states of all time steps concatenated along the first axis.

    `projected_inputs` has one tensor (active sequences, K, 4 * hidden_size) of gate inputs per time step.
    """
    states: list[Tensor] = []
    cell = None
    for gates in projected_inputs:
        active_count = len(gates)
        if states:
            gates = gates + functional.linear(states[-1][:active_count].to(gates.dtype), recurrent_weight)
        input_gate, forget_gate, cell_gate, output_gate = gates.float().chunk(4, -1)
        update = input_gate.sigmoid() * cell_gate.tanh()
        cell = update if cell is None else update.addcmul(forget_gate.sigmoid(), cell[:active_count])
        states.append(output_gate.sigmoid() * cell.tanh())
    return torch.cat(states)


class TvqaAdapt(Reasoner):
    """Each stream attends to an option and to the cast, and a second BiLSTM scores the result."""

    mixes_precision = True

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.embed = Embedder(sizes=sizes, width=settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.fusion = nn.ModuleDict({"shared": BiLstm(input_size=settings.width, hidden_size=_FIRST_HIDDEN_SIZE)})
        second_input_size = _INPUT_BLOCK_COUNT * 2 * _FIRST_HIDDEN_SIZE
        for modality in sizes.modalities:
            layers = {
                "second": _MaxPooledBiLstm(input_size=second_input_size, hidden_size=_SECOND_HIDDEN_SIZE),
                "score": nn.Linear(2 * _SECOND_HIDDEN_SIZE, 1),
            }
            self.fusion[modality] = nn.ModuleDict(layers)

    def score(self, batch: Batch) -> Tensor:
        """Return option scores (B, K), summed over streams."""
        assert batch.options
        encoder = self.fusion["shared"]
        options = encoder(self.embed.options(batch.options), batch.options.mask)  # (B, K, L, H)
        cast = None
        if batch.people:
            people_mask = batch.people.mask[..., 0]
            cast = encoder(self.embed.people(batch.people), people_mask), people_mask
        scores = []
        for modality, steps in batch.streams.items():
            layers: Any = self.fusion[modality]
            context, mask = pool_lines(encoder, self.embed.stream(modality, batch), steps)
            # An empty stream keeps one all-zero step, so that its options still get scores.
            mask = mask | (torch.arange(mask.shape[1], device=mask.device) == 0)
            attended_options = _apply_attention(context[:, None], options, batch.options.mask)  # (B, K, T, H)
            attended_cast = _apply_attention(context, *cast) if cast else torch.zeros_like(context)
            shared_inputs = torch.cat([context, attended_cast, attended_cast * context], -1)
            option_inputs = torch.cat([attended_options, attended_options * context[:, None]], -1)
            pooled = layers["second"].encode_and_pool(shared_inputs, option_inputs, mask)
            scores.append(layers["score"](self.dropout(pooled))[..., 0])
        return torch.stack(scores).sum(0)
