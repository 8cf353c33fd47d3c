"""Runs a Hugging Face encoder on packed sequences, each of which is one context followed by several options.

A context attends only to itself, and an option to its context and itself. Every option starts at the same position. So
a context is encoded once, and an option's states don't depend on the other options or their order. The linear layers
see one flat sequence without padding; only attention pads.

Dimensions: N tokens in total, S sequences, T tokens in the longest sequence, H heads, D hidden width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

# The architectures in which all of a token's position comes from `position_ids`, and tokens mix only in attention.
_PACKABLE_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "modernbert", "deberta-v2")
_ATTENTION_NAME = "phmr_packed"


@dataclass(frozen=True)
class Packing:
    """The layout of N packed tokens.

    Attributes:
        positions: (N,) each token's position in its context-option pair.
        segments: (N,) 0 for a context token, and otherwise the 1-based index of its option in the sequence.
        padded_indices: (S, T) the token at each padded slot. Padding repeats token 0.
        flat_indices: (N,) each token's slot in the flattened (S, T) layout.
        mask: (S, 1, T, T) True where a query may attend to a key.
        distances: (S, 1, T, T) the query's position minus the key's.
    """

    positions: Tensor
    segments: Tensor
    padded_indices: Tensor
    flat_indices: Tensor
    mask: Tensor
    distances: Tensor

    @classmethod
    def from_lengths(cls, sequences: Sequence[Sequence[int]], device: torch.device) -> Packing:
        """Lay out `sequences`, each of which lists the token count of its context and then of each option."""
        positions = []
        segments = []
        for context_length, *option_lengths in sequences:
            positions += range(context_length)
            segments += [0] * context_length
            for segment, option_length in enumerate(option_lengths, 1):
                positions += range(context_length, context_length + option_length)
                segments += [segment] * option_length
        token_indices = torch.arange(len(positions)).split([sum(lengths) for lengths in sequences])
        padded_indices = pad_sequence(list(token_indices), batch_first=True, padding_value=-1)
        is_valid = (padded_indices >= 0).to(device)
        flat_indices = (padded_indices >= 0).flatten().nonzero()[:, 0].to(device)
        padded_indices = padded_indices.clamp(min=0).to(device)
        position_ids = torch.tensor(positions, device=device)
        segment_ids = torch.tensor(segments, device=device)

        padded_segments = segment_ids[padded_indices]
        key_segments = padded_segments[:, None, :]
        mask = is_valid[:, None, :] & ((key_segments == 0) | (key_segments == padded_segments[:, :, None]))
        padded_positions = position_ids[padded_indices]
        distances = padded_positions[:, :, None] - padded_positions[:, None, :]
        return cls(position_ids, segment_ids, padded_indices, flat_indices, mask[:, None], distances[:, None])

    def pad(self, states: Tensor) -> Tensor:
        """Convert `states` from (N, H, D / H) to (S, H, T, D / H)."""
        padded = states.index_select(0, self.padded_indices.flatten())
        return padded.unflatten(0, self.padded_indices.shape).transpose(1, 2)

    def unpad(self, states: Tensor) -> Tensor:
        """Convert `states` from (S, H, T, D / H) to (N, H, D / H)."""
        return states.transpose(1, 2).flatten(0, 1).index_select(0, self.flat_indices)


def is_packable(config: Any) -> bool:
    """Return whether `encode_packed` supports the architecture of `config`."""
    if config.model_type == "deberta-v2":
        has_shared_projections = getattr(config, "share_att_key", False) and config.relative_attention
        has_both_terms = set(config.pos_att_type or ()) == {"c2p", "p2c"}
        return has_shared_projections and has_both_terms and not getattr(config, "conv_kernel_size", 0)
    return config.model_type in _PACKABLE_MODEL_TYPES


def encode_packed(encoder: Any, embeddings: Tensor, packing: Packing) -> Tensor:
    """Encode the input `embeddings` (N, embedding width), and return the last hidden states (N, D)."""
    inputs = {"inputs_embeds": embeddings[None], "position_ids": packing.positions[None]}
    if getattr(encoder.config, "type_vocab_size", 0):
        inputs["token_type_ids"] = packing.segments.clamp(max=min(1, encoder.config.type_vocab_size - 1))[None]
    if encoder.config.model_type == "deberta-v2":
        return _run_deberta_layers(encoder.encoder, encoder.embeddings(**inputs)[0], packing)
    # RoBERTa's positions start after its padding id.
    inputs["position_ids"] = inputs["position_ids"] + getattr(encoder.embeddings, "padding_idx", -1) + 1
    encoder.config._attn_implementation = _ATTENTION_NAME
    return encoder(**inputs, packing=packing).last_hidden_state[0]


def _attend_packed(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement the attention interface of transformers, from inputs (1, H, N, D / H) to (1, N, H, D / H)."""
    mask = packing.mask
    if sliding_window:
        # A padding query may have no key in its window, so it attends to itself.
        is_self = torch.eye(mask.shape[-1], dtype=torch.bool, device=mask.device)
        mask = (mask & (packing.distances.abs() < sliding_window)) | is_self
    query, key, value = (packing.pad(states[0].transpose(0, 1)) for states in (query, key, value))
    output = functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling)
    return packing.unpad(output)[None], None


AttentionInterface.register(_ATTENTION_NAME, _attend_packed)


def _run_deberta_layers(stack: Any, states: Tensor, packing: Packing) -> Tensor:
    """Run the layers of DeBERTa's `stack` on `states` (N, D).

    Its attention in transformers has no interface for packing, and needs the same positions in every sequence. This
    also projects only the relative positions that occur, which in short texts are a fraction of all 512.
    """
    relative_embeddings = stack.get_rel_embedding()
    center = len(relative_embeddings) // 2
    distances = packing.distances
    if stack.position_buckets > 0:
        distances = make_log_bucket_position(distances, stack.position_buckets, stack.max_relative_positions).long()
    rows = (distances + center).clamp(0, 2 * center - 1)
    first_row = int(rows.min())
    relative_embeddings = relative_embeddings[first_row : int(rows.max()) + 1]
    rows = rows - first_row
    mask_bias = torch.zeros_like(packing.mask, dtype=states.dtype).masked_fill(~packing.mask, -torch.inf)
    for layer in stack.layer:
        attended = _attend_disentangled(layer.attention.self, states, packing, relative_embeddings, rows, mask_bias)
        states = layer.attention.output(attended, states)
        states = layer.output(layer.intermediate(states), states)
    return states


def _attend_disentangled(
    attention: Any, states: Tensor, packing: Packing, relative_embeddings: Tensor, rows: Tensor, mask_bias: Tensor
) -> Tensor:
    """Compute DeBERTa's attention. `rows` (S, 1, T, T) indexes `relative_embeddings` (R, D) for each query and key."""

    def project(layer: Any, inputs: Tensor) -> Tensor:
        return layer(inputs).unflatten(-1, (attention.num_attention_heads, -1))

    # The score is a sum of three terms: content to content, content to position, and position to content.
    scale = (3 * attention.attention_head_size) ** -0.5
    query = packing.pad(project(attention.query_proj, states))
    key = packing.pad(project(attention.key_proj, states))
    value = packing.pad(project(attention.value_proj, states))
    relative_embeddings = attention.pos_dropout(relative_embeddings)
    position_keys = scale * project(attention.key_proj, relative_embeddings).permute(1, 2, 0)
    position_queries = scale * project(attention.query_proj, relative_embeddings).permute(1, 2, 0)
    rows = rows.expand(-1, query.shape[1], -1, -1)
    bias = (query @ position_keys).gather(-1, rows) + (key @ position_queries).gather(-1, rows.mT).mT
    bias = bias + mask_bias.to(bias.dtype)
    dropout = attention.dropout.p if attention.training else 0
    output = functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    return packing.unpad(output).flatten(1)
