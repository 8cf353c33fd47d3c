"""Initializes a run's reasoners from a model that was trained on another dataset (`start_from`)."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from phmr.core.errors import InputError
from phmr.core.hashing import hash_file
from phmr.core.plugins import get_short_name
from phmr.core.settings import FrozenModel
from phmr.corpus.fingerprint import HashedDataset, is_same_sample
from phmr.corpus.records import Dataset
from phmr.experiments.bundle import Bundle, load_bundle, load_bundle_weights
from phmr.experiments.provenance import Provenance
from phmr.features.runtime import Runtime
from phmr.features.text.model_identity import identify_text_model
from phmr.models.settings import Evidence, ModelSettings

if TYPE_CHECKING:
    from phmr.models.inputs import Sizes
    from phmr.models.layers import Reasoner
    from phmr.training.encoding import Encoder


class WarmStart(FrozenModel):
    """A saved model to initialize from.

    `key` hashes its weights, `evidence` lists its option features, and `samples` identify its training datasets.
    """

    directory: Path
    key: str
    evidence: tuple[Evidence, ...]
    samples: tuple[tuple[int, ...], ...]

    def extend_settings(self, model: ModelSettings) -> ModelSettings:
        """Add the saved model's option features to `model`, so that all of its weights can be loaded."""
        return model.replace(evidence=tuple(dict.fromkeys((*model.evidence, *self.evidence))))


def resolve_warm_start(runtime: Runtime, ref: str | None, dataset: Dataset) -> WarmStart | None:
    """Resolve `ref`, the value of `start_from`.

    Raise `InputError` if that model is incompatible with the settings, or was trained on any part of `dataset`.
    """
    if not ref:
        return None
    directory = runtime.registry.find(ref).absolute()
    model = runtime.settings.model
    provenance = Provenance(directory)
    bundle = provenance.bundle
    if not (bundle.accuracy and dataset.questions):
        raise InputError("start_from is for reasoners, so both datasets need questions; see types_from", directory)
    hashed_dataset = HashedDataset(dataset)
    provenance.require_known_overlap(hashed_dataset)
    fingerprint = hashed_dataset.fingerprint
    is_ancestor_dataset = any(is_same_sample(fingerprint.sample, sample) for sample in bundle.earlier_samples)
    if (
        is_ancestor_dataset
        or provenance.fingerprint.matches(fingerprint)
        or provenance.find_used_groups(hashed_dataset)
    ):
        message = "was trained on this dataset, so start_from would leak into the test split; choose another model"
        raise InputError(message, directory)
    _require_compatible_settings(bundle, model, directory)
    return WarmStart(
        directory=directory,
        key=hash_file(directory / "given.safetensors"),
        evidence=bundle.model.evidence if model.uses_frozen_features("reasoner") else (),
        samples=tuple(sample for sample in (bundle.sample, *bundle.earlier_samples) if sample),
    )


def _require_compatible_settings(bundle: Bundle, model: ModelSettings, directory: Path) -> None:
    """Raise `InputError` if the weights of `bundle` would have a different meaning under the settings `model`."""
    saved_reasoner = get_short_name(bundle.model.reasoner)
    if saved_reasoner != get_short_name(model.reasoner):
        preset_options = {"pretrained": "--preset best", "prm": "--preset paper", "transformer": "--preset finetune"}
        option = preset_options.get(saved_reasoner, f"--set model.reasoner={saved_reasoner}")
        raise InputError(f"has another reasoner; to start from it, give {option}", directory)

    saved_model = bundle.model.replace(reasoner=model.reasoner)
    mismatched_settings = []
    for setting in ("width", "heads", "trained_layers", "with_evidence"):
        is_used = setting in model.get_spec("reasoner").setting_names
        if is_used and getattr(saved_model, setting) != getattr(model, setting):
            mismatched_settings.append(setting)
    text_models = saved_model.get_text_models("reasoner")
    for setting, name in text_models.items():
        # Older bundles may store a hub model's branch name as its key.
        saved_key = identify_text_model(name) if bundle.hashes[name] == name else bundle.hashes[name]
        if saved_key != identify_text_model(getattr(model, setting)):
            mismatched_settings.append(setting)
    if saved_model.encoding_version != model.encoding_version:
        from phmr.models.encoder_config import VERSION_INDEPENDENT_ENCODERS

        encoders = [name for setting, name in text_models.items() if setting != "language_model"]
        if any(name.partition("@")[0] not in VERSION_INDEPENDENT_ENCODERS for name in encoders):
            mismatched_settings.append("encoding_version")
    if mismatched_settings:
        options = " ".join(f"--set model.{setting}={getattr(saved_model, setting)}" for setting in mismatched_settings)
        raise InputError(f"has other settings; to start from it, give {options}", directory)


def load_initial_weights(start: WarmStart, network: Reasoner, encoder: Encoder, sizes: Sizes) -> None:
    """Copy each transferable parameter of `start` into `network`. The others keep their initial values."""
    bundle, vocabulary = load_bundle(start.directory)
    saved_weights = load_bundle_weights(start.directory, bundle, "given")
    # Submodules whose inputs have a different meaning in this dataset.
    excluded_modules = {
        modality for modality, features in encoder.features.items() if bundle.recipes.get(modality) != features.recipe
    }
    if start.evidence:
        excluded_modules.add("people")
    if vocabulary.scheme != encoder.lexicon.scheme:
        excluded_modules.update(("letters", "traits"))
    token_ids = encoder.lexicon.ids
    saved_token_ids = [token_id for token_id, token in enumerate(vocabulary.pieces) if token in token_ids]
    new_token_ids = [token_ids[vocabulary.pieces[token_id]] for token_id in saved_token_ids]

    for name, parameter in network.named_parameters():
        if name not in saved_weights or not excluded_modules.isdisjoint(name.split(".")):
            continue
        target = parameter.detach()
        source = saved_weights[name].to(parameter.device)
        if name.endswith("tokens.weight"):
            target[new_token_ids] = source[saved_token_ids]
        elif start.evidence and target.shape[-1] == sum(sizes.evidence):
            target_widths = dict(zip(encoder.settings.evidence, sizes.evidence))
            _copy_option_feature_columns(target, source, target_widths, start.evidence)
        elif target.shape == source.shape:
            target.copy_(source)
    network.anchor_regularization()


def _copy_option_feature_columns(
    target: Any, source: Any, target_widths: dict[Evidence, int], source_features: tuple[Evidence, ...]
) -> None:
    """Copy the column block of each of `source_features` from `source` to `target`, if its shape is unchanged.

    Only the `rows` feature has a width that depends on the dataset, so its width in `source` is the remainder.
    """
    rows_width = source.shape[-1] - sum(target_widths[feature] for feature in source_features if feature != "rows")
    source_widths = [rows_width if feature == "rows" else target_widths[feature] for feature in source_features]
    target_blocks = dict(zip(target_widths, target.split(list(target_widths.values()), -1)))
    for feature, source_block in zip(source_features, source.split(source_widths, -1)):
        if source_block.shape == target_blocks[feature].shape:
            target_blocks[feature].copy_(source_block)
