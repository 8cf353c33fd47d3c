"""The training baseline: PRM implemented directly from the paper's equations, and a plain loop that reads HDF5."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from phmr.corpus.modalities import MODALITIES
from phmr.corpus.records import Question
from phmr.models.inputs import Batch, People, Steps
from phmr.models.layers import masked_mean
from phmr.models.reasoners.prm import Prm
from phmr.training.batches import Examples, Ragged
from phmr.training.settings import TrainSettings
from phmr.training.trainer import compute_learning_rates, get_parameter_groups

from .synthetic_data import FEATURE_WIDTHS


def _apply_attention(layer: Any, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
    context = torch.cat([layer.nothing.expand(len(x), -1, -1), context], dim=1)
    projected = (layer.query(x), *layer.key_value(context).chunk(2, -1))
    queries, keys, values = (tensor.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for tensor in projected)
    attention_mask = functional.pad(mask, (1, 0), value=True)[:, None, None]
    attended = functional.scaled_dot_product_attention(queries, keys, values, attention_mask)
    return layer.out(attended.transpose(1, 2).flatten(2))


class BaselinePrm(Prm):
    """PRM with the same parameters and logits as `Prm`, but with each layer applied separately."""

    def score(self, batch: Batch) -> Tensor:
        people = self.embed.people(batch.people)
        is_valid = batch.people.mask[..., 0]
        contextualized = self.among_people.norm(people + _apply_attention(self.among_people, people, people, is_valid))
        cast = torch.cat([contextualized, people], dim=1)
        cast_mask = is_valid.repeat(1, 2)
        options = self.embed.options(batch.options).flatten(1, 2)
        scores = 0
        for modality, steps in batch.streams.items():
            personality, answer, score = self.fusion[modality].values()
            context = self.embed.stream(modality, batch)
            context = personality.norm(context + _apply_attention(personality, context, cast, cast_mask))
            attended = _apply_attention(answer, options, context, steps.mask)
            x = answer.norm(options + answer.dropout(attended))
            x = (x + answer.feed_forward(x)).view(*batch.options.mask.shape, -1)
            scores = scores + score(masked_mean(x, batch.options.mask))[..., 0]
        return scores


def _slice_sequences(ragged: Ragged, steps: Tensor, index: int) -> list[Tensor]:
    spans = zip(ragged.starts[index].flatten().tolist(), ragged.lengths[index].flatten().tolist())
    return [steps[start : start + length] for start, length in spans]


class QuestionDataset(Dataset):
    """Questions that are tokenized in advance. Video features are read from HDF5 on each access."""

    def __init__(self, examples: Examples, questions: Sequence[Question], offsets: dict[str, int], path: Path) -> None:
        inputs: dict[str, Any] = {**examples.streams, "options": examples.options, "people": examples.people}
        steps = {name: ragged.steps.long().cpu() for name, ragged in inputs.items()}
        self.items = []
        for index in range(len(examples)):
            self.items.append({name: _slice_sequences(ragged, steps[name], index) for name, ragged in inputs.items()})
        self.questions = questions
        self.offsets = offsets
        self.file = h5py.File(path)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[dict[str, list[Tensor]], Tensor, int | None]:
        item = self.items[index]
        question = self.questions[index]
        visible_rows = item["video"][0][:, 0] - self.offsets[question.clip]
        return item, torch.from_numpy(self.file[question.clip][:])[visible_rows], question.answer


def collate_batch(items: list[Any], device: torch.device) -> tuple[Batch, Tensor]:
    def pad_steps(name: str) -> Steps:
        sequences = [sequence for item, _, _ in items for sequence in item[name]]
        steps = pad_sequence([*sequences, torch.zeros(1, 5, dtype=torch.long)], batch_first=True)[:-1].to(device)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        mask = (torch.arange(steps.shape[1]) < lengths[:, None]).to(device)
        shape = (len(items), -1, steps.shape[1]) if name in ("options", "people") else mask.shape
        return Steps(*(column.reshape(shape) for column in steps.unbind(-1)), mask.reshape(shape))

    rows = pad_sequence([rows for _, rows, _ in items], batch_first=True).to(device).float()
    video = torch.cat([torch.layer_norm(half, half.shape[2:], eps=1e-12) for half in rows.split(FEATURE_WIDTHS, 2)], 2)
    options = pad_steps("options")
    # `Prm` takes the options concatenated, with a bitmask of the option that each token belongs to.
    option_bits = options.mask * 2 ** torch.arange(options.mask.shape[1], device=device)[:, None]
    fields = (options.value, options.position, options.time, options.mark, option_bits, options.mask)
    merged = Steps(*(field.flatten(1) for field in fields))
    cast = pad_steps("people")
    people = People(**vars(cast), traits=torch.zeros(*cast.mask.shape[:2], 4, device=device))
    batch = Batch({name: pad_steps(name) for name in MODALITIES}, options, merged, people, {"video": video})
    return batch, torch.tensor([answer for _, _, answer in items], device=device)


def train_baseline(
    network: Prm,
    train: QuestionDataset,
    dev: QuestionDataset,
    settings: TrainSettings,
    checkpoint_path: Path,
    use_autocast: bool,
) -> None:
    device = network.temperature.device
    groups = [{"params": group} for group in get_parameter_groups(network)]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    loader_options: Any = {"batch_size": settings.batch_size, "collate_fn": lambda items: collate_batch(items, device)}
    loader = DataLoader(train, shuffle=True, **loader_options)
    for epoch in range(settings.epochs):
        network.train()
        for step, (batch, answers) in enumerate(loader, epoch * len(loader)):
            learning_rates = compute_learning_rates(settings, step, settings.epochs * len(loader))
            for group, learning_rate in zip(optimizer.param_groups, learning_rates):
                group["lr"] = learning_rate
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
                logits = network(batch)
            network.compute_loss(logits.float(), answers).backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            # The result is unused: evaluation runs so that its cost is timed.
            for batch, answers in DataLoader(dev, **loader_options):
                (network(batch).argmax(1) == answers).sum().item()
        torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_path)
