"""The reasoner of the `finetune` preset: a pretrained Hugging Face encoder whose top layers are fine-tuned.

An option's score is a linear function of its tokens' mean last hidden state, in the sequence

    [CLS] dense rows, person and traits, lines before, [MASK] lines after [SEP] option [SEP]

B is the batch size, K the number of options, N the number of tokens, and D the hidden width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from phmr.core.devices import select_training_dtype
from phmr.core.errors import InputError
from phmr.corpus.example import Example
from phmr.models.inputs import TIME_BANDS, TIMES, Batch, Sizes
from phmr.models.layers import Reasoner
from phmr.models.packed_encoder import Packing, encode_packed, is_packable
from phmr.models.pretrained_loading import load_pretrained
from phmr.models.reasoners.pretrained import PretrainedReasoner
from phmr.models.settings import ModelSettings
from phmr.models.truncation import truncate_options

_OPTION = "--set model.transformer="
_MAX_OPTION_TOKENS = 96
# [CLS], [MASK] and two [SEP], and RoBERTa's two unused positions.
_RESERVED_POSITIONS = 6
# Scales a projected, normalized row to about the magnitude of a token embedding.
_ROW_SCALE = 0.05
_LBFGS_ITERATIONS = 100

TokenIds = tuple[int, ...]


@dataclass
class _Context:
    """A distinct context in a batch, with the distinct options that its questions ask about, by index."""

    example: Example
    token_ids: TokenIds
    options: dict[TokenIds, int] = field(default_factory=dict)


class TransformerReasoner(Reasoner):
    """Scores options with the encoder `settings.transformer`.

    With `settings.with_evidence`, the `best` preset's linear model is fitted separately, and the two scores are added.
    The state dict omits the frozen weights, which are loaded from the pretrained model.
    """

    max_gradient_norm = 1.0

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        name = settings.transformer
        config = load_pretrained(transformers.AutoConfig, name, _OPTION)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            message = f"model.transformer must be a text encoder such as BERT, not {config.model_type}"
            raise InputError(f"{message}; for a generative model, set model.reasoner=llm", name)
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, name, _OPTION)
        self.encoder = load_pretrained(transformers.AutoModel, name, _OPTION, dtype=torch.float32)
        freeze_lower_layers(self.encoder, settings.trained_layers)
        for module in self.encoder.modules():
            if isinstance(module, nn.Dropout):
                module.p = settings.dropout

        max_positions = getattr(config, "max_position_embeddings", 512) - _RESERVED_POSITIONS - TIMES * len(sizes.dense)
        self.max_option_tokens = min(_MAX_OPTION_TOKENS, max_positions // 3)
        self.max_context_tokens = min(settings.context_tokens, max_positions - self.max_option_tokens)
        self._token_cache: dict[str, TokenIds] = {}

        embedding_width = self.encoder.get_input_embeddings().embedding_dim
        score_layer = nn.Linear(config.hidden_size, 1, bias=False)
        nn.init.zeros_(score_layer.weight)
        self.fusion = nn.ModuleDict({"score": score_layer})
        for modality, row_width in sizes.dense.items():
            self.fusion[modality] = _RowProjection(row_width=row_width, embedding_width=embedding_width)
        self.linear_model = None
        if settings.with_evidence:
            self.linear_model = PretrainedReasoner(settings=settings, sizes=replace(sizes, dense={}))
            self.linear_model.requires_grad_(False)

    def state_dict(self, **options: Any) -> dict[str, Tensor]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the weights, except the encoder's frozen ones."""
        trained_names = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        weights = super().state_dict(**options)
        return {name: weights[name] for name in weights if name in trained_names or not name.startswith("encoder.")}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the result of `state_dict`."""
        saved_names = self.state_dict().keys()
        frozen_weights = {name: tensor for name, tensor in super().state_dict().items() if name not in saved_names}
        return super().load_state_dict({**frozen_weights, **state_dict}, strict, assign)

    def fit_before_training(self, batch: Batch, targets: Tensor) -> None:
        """Fit the linear model to convergence on the training split, which a few epochs of AdamW would not do."""
        model = self.linear_model
        if model is None:
            return
        model.adapt(batch)
        model.requires_grad_(True)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=_LBFGS_ITERATIONS, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = model.compute_loss(model(batch), targets) + model.compute_regularization()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        optimizer.zero_grad()
        model.requires_grad_(False)

    def score(self, batch: Batch) -> Tensor:
        """Return scores (B, K). Each distinct context, and each distinct option of it, is encoded once."""
        contexts, option_indices = self._deduplicate(batch.examples)
        device = self.temperature.device
        use_autocast = self.training and select_training_dtype(device) == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
            encode = self._encode_packed if is_packable(self.encoder.config) else self._encode_pairs
            option_states = encode(contexts)
        option_scores = self.fusion["score"](torch.stack([states.float().mean(0) for states in option_states]))[:, 0]
        scores = option_scores[pad_sequence(option_indices, batch_first=True).to(device)]
        assert batch.options
        scores = nn.functional.pad(scores, (0, batch.options.mask.shape[1] - scores.shape[1]))
        # The linear model has seen the training answers, so the encoder would learn little from training on the sum.
        if self.linear_model is not None and not self.training:
            scores = scores + self.linear_model.score(batch)
        return scores

    def _deduplicate(self, examples: Sequence[Example]) -> tuple[list[_Context], list[Tensor]]:
        """Return the distinct contexts, and each example's options as indices into all the contexts' options."""
        contexts: dict[tuple[object, ...], _Context] = {}
        example_options = []
        for example in examples:
            token_ids = self.tokenize_context(example)
            row_bytes = [(name, rows.offsets.tobytes(), rows.values.tobytes()) for name, rows in example.rows.items()]
            context = contexts.setdefault((token_ids, *row_bytes), _Context(example, token_ids))
            options = self.tokenize_options(example.options)
            indices = [context.options.setdefault(option, len(context.options)) for option in options]
            example_options.append((context, torch.tensor(indices)))
        first_indices = {}
        option_count = 0
        for context in contexts.values():
            first_indices[id(context)] = option_count
            option_count += len(context.options)
        return list(contexts.values()), [first_indices[id(context)] + indices for context, indices in example_options]

    def _tokenize(self, text: str) -> TokenIds:
        """Tokenize `text` as a continuation. A special token's name in it stays plain text."""
        if text not in self._token_cache:
            encoding = self.tokenizer(f" {text}", add_special_tokens=False, split_special_tokens=True)
            self._token_cache[text] = tuple(encoding["input_ids"])
        return self._token_cache[text]

    def _get_special_token(self, name: str) -> TokenIds:
        token_id = getattr(self.tokenizer, f"{name}_token_id")
        return () if token_id is None else (token_id,)

    def tokenize_context(self, example: Example) -> TokenIds:
        """Tokenize the person, and as much of the lines nearest the masked span as `max_context_tokens` allows."""
        header = ()
        if example.person:
            text = f"{example.person} is {example.personality}." if example.personality else f"{example.person}."
            header = self._tokenize(text)[: self.max_context_tokens]
        budget = self.max_context_tokens - len(header)
        line_tokens: dict[int, TokenIds] = {}
        past_count = len(example.before)
        for index in example.sort_lines_by_distance():
            if budget <= 0:
                break
            tokens = self._tokenize(str(example.lines[index]))
            line_tokens[index] = tokens[-budget:] if index < past_count else tokens[:budget]
            budget -= len(tokens)
        past = [token for index in sorted(line_tokens) if index < past_count for token in line_tokens[index]]
        future = [token for index in sorted(line_tokens) if index >= past_count for token in line_tokens[index]]
        if future:
            future[:0] = self._get_special_token("mask")
        return (*self._get_special_token("cls"), *header, *past, *future, *self._get_special_token("sep"))

    def tokenize_options(self, options: Sequence[str]) -> list[TokenIds]:
        """Tokenize `options`, each with a final separator. Long ones are truncated so that they stay different."""
        half_length = self.max_option_tokens // 2
        token_lists = truncate_options([list(self._tokenize(option)) for option in options], half_length, half_length)
        # An option needs a token to pool, even if the tokenizer drops all of its characters.
        return [(*tokens, *self._get_special_token("sep")) or (0,) for tokens in token_lists]

    def _embed_tokens(self, token_ids: Sequence[int]) -> Tensor:
        ids = torch.tensor(token_ids, dtype=torch.long, device=self.temperature.device)
        return self.encoder.get_input_embeddings()(ids)

    def _embed_context(self, context: _Context) -> Tensor:
        """Return the input embeddings (tokens, width) of `context`, with its dense rows after the first token."""
        token_embeddings = self._embed_tokens(context.token_ids)
        row_embeddings = [self.fusion[name](rows.values, rows.offsets) for name, rows in context.example.rows.items()]
        return torch.cat([token_embeddings[:1], *row_embeddings, token_embeddings[1:]])

    def _encode_packed(self, contexts: Sequence[_Context]) -> list[Tensor]:
        """Return the last hidden states of each option, from one sequence per context."""
        embeddings = []
        sequences = []
        for context in contexts:
            context_embeddings = self._embed_context(context)
            embeddings += [context_embeddings, self._embed_tokens(sum(context.options, ()))]
            sequences.append([len(context_embeddings), *map(len, context.options)])
        packing = Packing.from_lengths(sequences, self.temperature.device)
        states = encode_packed(self.encoder, torch.cat(embeddings), packing)
        segments = states.split([length for lengths in sequences for length in lengths])
        is_option = [index > 0 for lengths in sequences for index in range(len(lengths))]
        return [segment for segment, keep in zip(segments, is_option) if keep]

    def _encode_pairs(self, contexts: Sequence[_Context]) -> list[Tensor]:
        """Return the last hidden states of each option, from one padded sequence per context-option pair."""
        pairs = []
        option_slices = []
        for context in contexts:
            context_embeddings = self._embed_context(context)
            for option in context.options:
                pairs.append(torch.cat([context_embeddings, self._embed_tokens(option)]))
                option_slices.append(slice(len(context_embeddings), len(pairs[-1])))
        mask = pad_sequence([pair.new_ones(len(pair), dtype=torch.long) for pair in pairs], batch_first=True)
        output = self.encoder(inputs_embeds=pad_sequence(pairs, batch_first=True), attention_mask=mask)
        return [states[option_slice] for states, option_slice in zip(output.last_hidden_state, option_slices)]


class _RowProjection(nn.Module):
    """Converts a dense modality's visible rows to input embeddings: one for each time bucket that has any rows."""

    def __init__(self, *, row_width: int, embedding_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(row_width, embedding_width)
        self.times = nn.Embedding(TIMES, embedding_width)

    def forward(self, values: np.ndarray, offsets: np.ndarray) -> Tensor:
        """Average `values` (rows, row width) by the bucket of `offsets` (rows,). Return (buckets, embedding width)."""
        bands = np.digitize(np.abs(offsets), TIME_BANDS)
        row_buckets = np.where(offsets < 0, TIMES // 2 - 1 - bands, TIMES // 2 + bands)
        buckets = np.unique(row_buckets)
        means = np.stack([values[row_buckets == bucket].mean(0) for bucket in buckets])
        device = self.times.weight.device
        rows = nn.functional.layer_norm(torch.from_numpy(means).to(device), means.shape[1:])
        return _ROW_SCALE * (self.projection(rows) + self.times(torch.from_numpy(buckets).to(device)))


def freeze_lower_layers(encoder: nn.Module, trained_layer_count: int) -> None:
    """Freeze all of `encoder` but its last `trained_layer_count` layers, so that the backward pass stops there."""
    layer_lists = [module for module in encoder.modules() if isinstance(module, nn.ModuleList)]
    layers = max(layer_lists, key=len)
    encoder.requires_grad_(False)
    layers[max(0, len(layers) - trained_layer_count) :].requires_grad_(True)
