"""The steps that reasoners and neural predictors share: building an encoder, training, saving and loading."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from phmr.core.caching import cache_recent
from phmr.core.devices import limit_threads, resolve_devices
from phmr.core.progress import show_progress
from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modalities, Modality
from phmr.corpus.vocabulary import Lexicon
from phmr.experiments.folds import FoldData
from phmr.experiments.results import WEIGHTS_FILE, TrainingHistory
from phmr.features.runtime import Runtime
from phmr.models.layers import Network
from phmr.models.settings import ModelSettings
from phmr.store.feature_sets import FeatureSets, load_feature_set
from phmr.store.results import RESULT, Ref
from phmr.training.batches import Examples
from phmr.training.encoding import Encoder, Tokenized
from phmr.training.feature_table import load_table
from phmr.training.settings import TrainSettings
from phmr.training.trainer import fit_network

# With fewer parameters, a step is so short that thread synchronization takes longer than the computation.
_MIN_MULTITHREADED_PARAMETERS = 50_000


def get_device(runtime: Runtime) -> torch.device:
    """Return the device for training and inference: the first that the `device` setting selects."""
    return resolve_devices(runtime.settings.device)[0]


def load_feature_tables(runtime: Runtime, features: FeatureSets) -> dict[Modality, Tensor]:
    """Load each of `features` as one table of rows, which batches index."""
    store = runtime.open_store()
    device = get_device(runtime)
    scratch_directory = runtime.root / "scratch"
    return {name: load_table(store, feature_set, device, scratch_directory) for name, feature_set in features.items()}


@cache_recent(1)
def _load_cached_tables(runtime: Runtime, feature_refs: tuple[tuple[Modality, Ref], ...]) -> dict[Modality, Tensor]:
    return load_feature_tables(runtime, {name: load_feature_set(runtime.root, ref) for name, ref in feature_refs})


@cache_recent(2)
def _load_cached_lexicon(runtime: Runtime, fold: FoldData) -> tuple[Lexicon, Tokenized]:
    """Return the lexicon of `fold`, and a cache of tokenized texts that its encoders fill."""
    dataset = fold.load_dataset(runtime)
    return Lexicon(fold.load_vocabulary(runtime), dataset.characters, dataset.clips.values()), {}


def create_encoder(runtime: Runtime, fold: FoldData, model: ModelSettings, modalities: Modalities) -> Encoder:
    """Create the encoder of `fold` for `model`. Feature tables, the lexicon and tokens are cached across trainings."""
    features = fold.load_feature_sets(runtime, modalities)
    tables = _load_cached_tables(runtime, tuple(fold.features.items())) if features else {}
    lexicon, tokenized = _load_cached_lexicon(runtime, fold)
    return Encoder(lexicon, model, get_device(runtime), features, tables, tokenized)


def train_network[AnyNetwork: Network](
    build_network: Callable[[], AnyNetwork],
    train: Examples,
    dev: Examples,
    settings: TrainSettings,
    checkpoint_directory: Path,
    title: str,
) -> tuple[AnyNetwork, TrainingHistory, Tensor]:
    """Call `build_network` under `settings.seed`, and train the network with a progress bar labelled `title`.

    Return the network, its history, and its logits for `dev`.
    """
    start_time = time.monotonic()
    torch.manual_seed(settings.seed)
    network = build_network().to(train.device)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    thread_limit = limit_threads(1) if 0 < parameter_count < _MIN_MULTITHREADED_PARAMETERS else nullcontext()
    if network.is_trainable:
        with thread_limit, show_progress(title, settings.epochs, "epochs") as progress:
            state = fit_network(network, train, dev, settings, checkpoint_directory, progress.update_since_first)
    else:
        state = fit_network(network, train, dev, settings, checkpoint_directory)
    history = TrainingHistory(
        train_loss=[epoch.train_loss for epoch in state.history],
        dev_loss=[epoch.dev_loss for epoch in state.history],
        seconds=time.monotonic() - start_time,
    )
    return network, history, state.best_dev_logits


def save_training_result(network: Network, result: FrozenModel, output_directory: Path) -> None:
    """Write `result` and the weights of `network` to `output_directory`."""
    (output_directory / RESULT).write_text(result.model_dump_json(), encoding="utf-8")
    # safetensors rejects tensors that share memory, as tied weights do.
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    (output_directory / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))


def load_for_inference[AnyNetwork: Network](
    network: AnyNetwork, weights: Mapping[str, Tensor], device: torch.device
) -> AnyNetwork:
    """Load `weights` into `network`, and return it on `device` in evaluation mode."""
    network.load_state_dict(weights)
    return network.to(device).eval()
