"""The training loop that all neural reasoners and predictors share, and temperature scaling."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from phmr.core.devices import select_training_dtype
from phmr.core.errors import WorkError
from phmr.core.hashing import hash_to_int
from phmr.core.progress import show_progress
from phmr.models.layers import Network
from phmr.training.batches import Examples
from phmr.training.checkpoints import EpochMetrics, TrainingState, load_checkpoint, save_checkpoint
from phmr.training.settings import TrainSettings

# An epoch that takes longer than this is also checkpointed part way, which bounds the work that a kill loses.
CHECKPOINT_SECONDS = 120.0
_INFERENCE_BATCH_SIZES = {"cpu": 32, "cuda": 128, "mps": 128}
# The candidates for the standard deviation of the calibrated logits. The first gives near-uniform probabilities and
# keeps the ranking of the classes.
_MIN_LOGIT_STD = 0.01
_LOGIT_STDS = _MIN_LOGIT_STD * torch.logspace(0, 3.5, 351, dtype=torch.float64)
# The 5% critical value of a likelihood-ratio test with one degree of freedom. Early stopping picks the best of many
# epochs on the same split, so a smaller statistic is no evidence that the model beats uniform probabilities.
_CRITICAL_STATISTIC = 3.84


def get_parameter_groups(network: Network) -> list[list[torch.nn.Parameter]]:
    """Return the parameters under `network.fusion`, and all others. The two groups have separate learning rates."""
    fusion_parameters = []
    other_parameters = []
    for name, parameter in network.named_parameters():
        group = fusion_parameters if name.startswith("fusion.") else other_parameters
        group.append(parameter)
    return [fusion_parameters, other_parameters]


def compute_learning_rates(settings: TrainSettings, step: int, total_steps: int) -> list[float]:
    """Return the learning rate of each of `get_parameter_groups` at `step`: linear warmup, then linear decay."""
    warmup_steps = max(1.0, settings.warmup * total_steps)
    factor = min((step + 1) / warmup_steps, (total_steps - step) / max(total_steps - warmup_steps, 1), 1)
    return [settings.fusion_learning_rate * factor, settings.learning_rate * factor]


@torch.no_grad()
def compute_logits(network: Network, examples: Examples) -> Tensor:
    """Return the logits of `examples` in their original order, on the CPU. Inference is always in float32."""
    network.eval()
    batch_size = network.inference_batch_size or _INFERENCE_BATCH_SIZES[examples.device.type]
    batches = examples.split_by_length(torch.arange(len(examples)), batch_size)
    batch_logits = []
    # A trainable network is scored under the progress bar of its epochs.
    with nullcontext() if network.is_trainable else show_progress("Scoring", len(examples), "questions") as progress:
        for indices in batches:
            batch_logits.append(network(examples.get_batch(indices)))
            if progress:
                progress.update(sum(map(len, batch_logits)))
    return torch.cat(batch_logits).cpu()[torch.cat(batches).argsort()]


def fit_network(
    network: Network,
    train: Examples,
    dev: Examples,
    settings: TrainSettings,
    checkpoint_directory: Path,
    on_progress: Callable[[float], object] = lambda epoch_count: None,
) -> TrainingState:
    """Train `network` with early stopping on `dev`, leave it with its best weights, and return the final state.

    Training resumes from the latest checkpoint, if any. `on_progress` receives the completed epochs, as a float.
    A network without trainable parameters is only calibrated.
    """
    if train.evidence:
        whole_split = Examples.get_batch(replace(train, tables={}), torch.arange(len(train)))
        network.fit_before_training(whole_split, train.targets.to(train.device))
    if network.is_trainable:
        state = _run_epochs(network, train, dev, settings, checkpoint_directory, on_progress)
        network.load_state_dict(state.best_weights)
    else:
        state = TrainingState(best_dev_logits=compute_logits(network, dev))
    if settings.calibrate:
        network.temperature.fill_(fit_temperature(state.best_dev_logits, dev.targets))
    return state


def _run_epochs(
    network: Network,
    train: Examples,
    dev: Examples,
    settings: TrainSettings,
    checkpoint_directory: Path,
    on_progress: Callable[[float], object],
) -> TrainingState:
    parameter_groups = [{"params": parameters} for parameters in get_parameter_groups(network)]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=settings.weight_decay, fused=True)
    state = load_checkpoint(checkpoint_directory, network, optimizer)
    steps_per_epoch = math.ceil(len(train) / settings.batch_size)
    for epoch in range(len(state.history), settings.epochs):
        if state.history and epoch - 1 - state.best_epoch >= settings.patience:
            break
        total_loss = torch.zeros(())
        checkpoint_time = time.monotonic()
        for step_count, total_loss in _train_epoch(network, optimizer, train, settings, epoch, state.epoch_progress):
            if step_count < steps_per_epoch:
                if time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                    state.epoch_progress = _capture_progress(step_count, total_loss, train.device)
                    save_checkpoint(checkpoint_directory, network, optimizer, state)
                    checkpoint_time = time.monotonic()
                on_progress(epoch + step_count / steps_per_epoch)
        state.epoch_progress = {}

        dev_logits = compute_logits(network, dev)
        metrics = EpochMetrics(
            train_loss=total_loss.item() / len(train),
            dev_loss=network.compute_loss(dev_logits, dev.targets).item(),
            dev_quality=network.compute_selection_metric(dev_logits, dev.targets),
        )
        if not math.isfinite(metrics.train_loss + metrics.dev_loss):
            raise WorkError(
                f"the loss became NaN in epoch {epoch + 1}, so no model was saved; lower the learning rates "
                f"(learning_rate={settings.learning_rate}, fusion_learning_rate={settings.fusion_learning_rate})"
            )
        state.history.append(metrics)
        if state.best_epoch == epoch:
            state.best_weights = {name: tensor.detach().clone() for name, tensor in network.state_dict().items()}
            state.best_dev_logits = dev_logits
        save_checkpoint(checkpoint_directory, network, optimizer, state)
        on_progress(epoch + 1)
    return state


def _capture_progress(step_count: int, total_loss: Tensor, device: torch.device) -> dict[str, Tensor]:
    """Return the `TrainingState.epoch_progress` after `step_count` steps of an epoch."""
    progress = {"steps": torch.tensor(step_count), "total_loss": total_loss, "cpu_rng": torch.get_rng_state()}
    if device.type != "cpu":
        progress["device_rng"] = torch.get_device_module(device).get_rng_state(device)
    return progress


def _train_epoch(
    network: Network,
    optimizer: torch.optim.Optimizer,
    train: Examples,
    settings: TrainSettings,
    epoch: int,
    progress: dict[str, Tensor],
) -> Iterator[tuple[int, Tensor]]:
    """Train for the zero-based `epoch`, from `progress` unless that is empty.

    After each step, yield the epoch's step count and its loss summed over examples, without the regularization term.
    """
    # The seed depends only on the settings and the epoch, so a resumed epoch has the same batches.
    torch.manual_seed(hash_to_int(settings.seed, epoch))
    batches = train.shuffle_batches(settings.batch_size)
    first_step = int(progress.get("steps", 0))
    total_loss = progress.get("total_loss", torch.zeros(())).to(train.device)
    if progress:
        torch.set_rng_state(progress["cpu_rng"])
    if "device_rng" in progress and train.device.type != "cpu":
        torch.get_device_module(train.device).set_rng_state(progress["device_rng"], train.device)

    network.train()
    dtype = select_training_dtype(train.device)
    steps_per_epoch = math.ceil(len(train) / settings.batch_size)
    use_autocast = network.mixes_precision and dtype == torch.bfloat16
    for step, indices in islice(enumerate(batches), first_step, None):
        learning_rates = compute_learning_rates(
            settings, epoch * steps_per_epoch + step, settings.epochs * steps_per_epoch
        )
        for group, learning_rate in zip(optimizer.param_groups, learning_rates):
            group["lr"] = torch.tensor(learning_rate)
        targets = train.targets[indices].to(train.device, non_blocking=train.device.type == "cuda")
        optimizer.zero_grad()
        batch = train.get_batch(indices, dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            logits = network(batch)
        loss = network.compute_loss(logits.float(), targets)
        (loss + network.compute_regularization()).backward()
        if network.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(network.parameters(), network.max_gradient_norm)
        optimizer.step()
        total_loss += loss.detach() * len(indices)
        yield step + 1, total_loss


def fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """Return the temperature for `logits` of shape (examples, classes), in which a missing class is minus infinity.

    `targets` holds class indices (examples,) or class probabilities (examples, classes).
    """
    is_answered = logits.isfinite().any(1)
    if not is_answered.any():
        return 1.0
    logits = logits[is_answered]
    targets = targets[is_answered]
    is_valid = logits.isfinite()
    class_counts = is_valid.sum(1, keepdim=True)
    logits = logits.double().masked_fill(~is_valid, 0)
    logits = (logits - logits.sum(1, keepdim=True) / class_counts) * is_valid
    logit_std = logits[is_valid].square().mean().sqrt().item()
    if logit_std == 0:
        return 1.0
    if targets.ndim == 1:
        targets = torch.nn.functional.one_hot(targets, logits.shape[1])
    # Laplace's rule of succession, as in Platt scaling: n correct answers of n support a confidence of
    # (n + 1) / (n + classes), and never 1.
    smoothing = class_counts / (len(logits) + class_counts)
    targets = ((1 - smoothing) * targets + smoothing / class_counts) * is_valid

    def compute_total_loss(scale: float) -> float:
        log_probabilities = (scale * logits).masked_fill(~is_valid, -torch.inf).log_softmax(1)
        return -(targets * log_probabilities)[is_valid].sum().item()

    scale = min((_LOGIT_STDS / logit_std).tolist(), key=compute_total_loss)
    # Positive-part James-Stein shrinkage towards uniform probabilities. It vanishes as the evidence grows.
    statistic = 2 * (compute_total_loss(0) - compute_total_loss(scale))
    scale *= 1 - _CRITICAL_STATISTIC / max(statistic, _CRITICAL_STATISTIC)
    return 1 / max(scale, min(1, _MIN_LOGIT_STD / logit_std))
