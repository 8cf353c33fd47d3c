"""A model bundle: everything needed for inference, in one immutable directory without pickle files."""

import datetime
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modality
from phmr.corpus.settings import DatasetSettings, SplitSettings
from phmr.corpus.vocabulary import Vocabulary
from phmr.evaluation.metrics import PersonalityMetrics
from phmr.features.settings import AudioSettings, VideoSettings
from phmr.models.settings import ModelSettings
from phmr.store.checksums import MANIFEST, CorruptDataError, require_known_format, require_valid_directory
from phmr.store.recipe import Recipe
from phmr.store.registry import Registry
from phmr.training.settings import TrainSettings, View

FORMAT = 5
# Only in a bundle with plugins: a copy of their source code, and the model's dev probabilities by question hash.
# A bundle whose reasoner uses a server has the latter too.
CODE_DIRECTORY = "code"
DEV_SCORES_FILE = "dev.json"
# Only in a bundle without a reasoner: the predictor's probabilities for the dev speakers.
DEV_SPEAKERS_FILE = "dev-speakers.json"


class BundledPredictor(FrozenModel):
    """The inputs and test metrics of a bundle's personality predictor.

    On the training examples, `usual` is each type's mean predicted probability, and `prior` its relative frequency.
    Format 1 has no `prior`. `met_strangers` means that it was tested on unseen characters. `dev_clips` are the clips
    that it was fitted on in addition to the training split.
    """

    modalities: tuple[Modality, ...]
    usual: list[float]
    prior: list[float] | None = None
    metrics: PersonalityMetrics
    met_strangers: bool = False
    dev_clips: tuple[str, ...] = ()


class Bundle(FrozenModel):
    """A saved model's metadata, stored as `bundle.json`. `recipes` has an entry for each dense modality.

    `hashes` are content hashes of the tables, features, text models and plugins. `sample` is the text sample of the
    dataset's `Fingerprint`. `accuracy` is empty if the model has no reasoner. `has_lent_types` means that another model
    imputed some of the labels. `earlier_samples` identify the training datasets of the model that it `started_from`.
    """

    format: int = FORMAT
    video: VideoSettings
    audio: AudioSettings = AudioSettings()
    model: ModelSettings
    train: TrainSettings
    split: SplitSettings
    dataset: DatasetSettings
    view: View
    recipes: dict[Modality, Recipe]
    predictor: BundledPredictor | None
    accuracy: dict[str, float]
    hashes: dict[str, str]
    trained_groups: list[str]
    trained_clips: list[str]
    sample: tuple[int, ...] = ()
    dataset_name: str | None = None
    has_lent_types: bool = False
    started_from: str | None = None
    earlier_samples: tuple[tuple[int, ...], ...] = ()


class ListedModel(FrozenModel):
    """A row of `phmr models list`. `bundle` is None if the model's directory is corrupt."""

    model: str
    champion: bool
    saved: str
    bundle: Bundle | None


def migrate_bundle(
    stored_format: int, *, metadata: dict[str, Any] | None = None, weights: dict[str, Any] | None = None
) -> None:
    """Upgrade a bundle's `metadata` (the parsed `bundle.json`) or `weights` from `stored_format`, in place.

    Either may be omitted, since metadata is loaded without torch. `metadata["format"]` keeps its stored value, from
    which `Provenance` knows that formats 1 to 3 have no passage hashes.
    """
    if stored_format == 1:
        # Video was the only dense modality.
        if metadata is not None:
            recipe = metadata.pop("recipe")
            metadata["recipes"] = {"video": recipe} if recipe else {}
        if weights is not None and "scenery.weight" in weights:
            weights["scenery.video.weight"] = weights.pop("scenery.weight")
    if stored_format <= 3 and metadata is not None:
        metadata["model"]["encoding_version"] = 1


def load_bundle(directory: Path) -> tuple[Bundle, Vocabulary]:
    """Verify the bundle in `directory`, of any known format, and load its metadata and vocabulary. No code is run."""
    metadata = json.loads((require_valid_directory(directory) / "bundle.json").read_bytes())
    require_known_format(metadata["format"], FORMAT, "model", directory)
    migrate_bundle(metadata["format"], metadata=metadata)
    bundle = Bundle.model_validate(metadata)
    return bundle, Vocabulary.model_validate_json((directory / "vocabulary.json").read_bytes())


def load_bundle_weights(directory: Path, bundle: Bundle, network: str) -> dict[str, Any]:
    """Load the state dict of `network`, which is `given`, `predicted` or `personality`, with the current keys."""
    from safetensors.torch import load_file

    weights = load_file(directory / f"{network}.safetensors")
    migrate_bundle(bundle.format, weights=weights)
    return weights


def list_models(registry: Registry, champions: Collection[str]) -> list[ListedModel]:
    """List every saved model in `registry`, oldest first."""
    models = []
    for name in registry.list_model_names():
        directory = registry.root / name
        save_time = datetime.datetime.fromtimestamp((directory / MANIFEST).stat().st_mtime).astimezone()
        try:
            bundle, _ = load_bundle(directory)
        except CorruptDataError:
            bundle = None
        timestamp = save_time.isoformat(timespec="seconds")
        models.append(ListedModel(model=name, champion=name in champions, saved=timestamp, bundle=bundle))
    return models
