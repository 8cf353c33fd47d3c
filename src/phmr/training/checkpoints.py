"""Checkpoints after and within epochs. A resumed training reaches the same weights as an uninterrupted one."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from phmr.core.filesystem import remove_directory
from phmr.models.layers import Network
from phmr.store.checksums import is_valid_directory, write_checksummed_directory
from phmr.store.ownership import has_only_checkpoint_files


@dataclass(frozen=True)
class EpochMetrics:
    """The metrics of one epoch. `dev_quality` is the network's selection metric, for which higher is better."""

    train_loss: float
    dev_loss: float
    dev_quality: float


@dataclass
class TrainingState:
    """The metrics of each completed epoch, and the weights and dev logits after the best of them.

    Within an epoch, `epoch_progress` holds its completed `steps`, its `total_loss` and the random generators' states.
    """

    history: list[EpochMetrics] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_dev_logits: Tensor = field(default_factory=lambda: torch.empty(0))
    epoch_progress: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_epoch(self) -> int:
        """The zero-based index of the epoch with the highest `dev_quality`."""
        return max(range(len(self.history)), key=lambda epoch: self.history[epoch].dev_quality)


_HISTORY_ADAPTER = TypeAdapter(list[EpochMetrics])


def save_checkpoint(directory: Path, network: Network, optimizer: torch.optim.Optimizer, state: TrainingState) -> None:
    """Write a checkpoint under `directory`, and delete the earlier ones."""
    tensors = {f"now/{name}": tensor for name, tensor in network.state_dict().items()}
    tensors |= {f"best/{name}": tensor for name, tensor in state.best_weights.items()}
    tensors |= {f"progress/{name}": tensor for name, tensor in state.epoch_progress.items()}
    tensors["dev/logits"] = state.best_dev_logits
    for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
        tensors |= {f"{parameter_index}/{name}": tensor for name, tensor in parameter_state.items()}
    existing_checkpoints = set(filter(has_only_checkpoint_files, directory.glob("epoch-*")))
    step_suffix = f"-step-{int(state.epoch_progress['steps']):08}" if state.epoch_progress else ""
    checkpoint = directory / f"epoch-{len(state.history):05}{step_suffix}"
    if checkpoint in existing_checkpoints:  # It is corrupt, or training would have resumed from it.
        remove_directory(checkpoint)
    with write_checksummed_directory(checkpoint) as temporary_directory:
        (temporary_directory / "state.safetensors").write_bytes(safetensors.torch.save(tensors))
        (temporary_directory / "history.json").write_bytes(_HISTORY_ADAPTER.dump_json(state.history))
    for earlier_checkpoint in existing_checkpoints - {checkpoint}:
        shutil.rmtree(earlier_checkpoint, ignore_errors=True)


def load_checkpoint(directory: Path, network: Network, optimizer: torch.optim.Optimizer) -> TrainingState:
    """Restore `network` and `optimizer` from the latest valid checkpoint. If there is none, return an empty state."""
    newest_first = sorted(directory.glob("epoch-*"), reverse=True)
    checkpoint = next(filter(is_valid_directory, newest_first), None)
    if checkpoint is None:
        return TrainingState()
    tensors_by_prefix: dict[str, dict[str, Tensor]] = {}
    for key, tensor in safetensors.torch.load_file(checkpoint / "state.safetensors").items():
        prefix, _, name = key.partition("/")
        tensors_by_prefix.setdefault(prefix, {})[name] = tensor.clone()
    network.load_state_dict(tensors_by_prefix.pop("now"))
    best_weights = tensors_by_prefix.pop("best", {})
    best_dev_logits = tensors_by_prefix.pop("dev")["logits"]
    epoch_progress = tensors_by_prefix.pop("progress", {})
    optimizer_state = {int(parameter_index): tensors for parameter_index, tensors in tensors_by_prefix.items()}
    optimizer.load_state_dict({"state": optimizer_state, "param_groups": optimizer.state_dict()["param_groups"]})
    history = _HISTORY_ADAPTER.validate_json((checkpoint / "history.json").read_bytes())
    return TrainingState(history, best_weights, best_dev_logits, epoch_progress)
