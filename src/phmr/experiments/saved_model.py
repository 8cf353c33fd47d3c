"""Loads a saved model, and scores datasets with the settings and feature recipes that it was trained with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import safetensors.numpy

from phmr.core.errors import InputError, WorkError
from phmr.core.settings import FrozenModel
from phmr.corpus.anonymization import NEW_PERSON
from phmr.corpus.modalities import Modalities
from phmr.corpus.records import Character, Dataset, Question
from phmr.corpus.speakers import SpeakerExample
from phmr.corpus.vocabulary import Lexicon
from phmr.experiments.bundle import Bundle, BundledPredictor, load_bundle, load_bundle_weights
from phmr.experiments.bundled_plugins import resolve_bundled_plugins
from phmr.experiments.fitting import get_device, load_feature_tables, load_for_inference
from phmr.experiments.personality import SavedPredictor, TraitEstimator, get_trait_estimator
from phmr.experiments.results import PROJECTIONS_FILE, Scores
from phmr.features.extraction import extract_in_process, lease_features
from phmr.features.planning import prepare_for_model
from phmr.features.runtime import Runtime
from phmr.features.source import VideoSource
from phmr.features.text.model_identity import find_text_model
from phmr.models.spec import Role
from phmr.store.feature_sets import FeatureSet, FeatureSets, load_feature_set
from phmr.training.batches import Examples
from phmr.training.encoding import Encoder
from phmr.training.examples import CastTraits, encode_questions, predict_option_probabilities
from phmr.training.text_examples import create_frame_reader

if TYPE_CHECKING:
    from phmr.training.projections import Projections

Types = Literal["given", "predicted"]


class SavedModel:
    """The bundle in `directory`, with a `runtime` that has the networks, text models and backbones of its training.

    A plugin is imported only from a location that the caller's settings name, never from one that the bundle names.
    Likewise, only the caller's `model.llm_url` receives requests.
    """

    def __init__(self, runtime: Runtime, directory: Path) -> None:
        self.directory = directory
        self.name = directory.name
        self.bundle, self.vocabulary = load_bundle(directory)
        self.runtime = _restore_runtime(runtime, directory, self.bundle)
        # The networks that have been loaded, by the stem of their weights file.
        self._networks: dict[str, Any] = {}

    @property
    def predictor(self) -> BundledPredictor:
        """The metadata of the personality predictor. It raises `InputError` if the bundle has none."""
        if not self.bundle.predictor:
            message = (
                "this model has no personality predictor: its dataset had no speakers with types, or controls=false"
            )
            raise InputError(message, self.directory)
        return self.bundle.predictor

    @property
    def trait_estimator(self) -> TraitEstimator:
        """The estimator that applies the personality predictor."""
        return get_trait_estimator(self.runtime.settings.model)

    @cached_property
    def projections(self) -> Projections | None:
        """The reasoner's cross-modal projections, or None if it has none."""
        path = self.directory / PROJECTIONS_FILE
        if not path.exists():
            return None
        from phmr.training.projections import Projections  # It takes seconds to import.

        return Projections.from_arrays(safetensors.numpy.load_file(path))

    def load_network(self, role: Role, name: str, encoder: Encoder, modalities: Modalities, examples: Examples) -> Any:
        """Return the network whose weights file has the stem `name`. The first call builds it to fit `examples`."""
        if name not in self._networks:
            # In a notebook, a plugin may have been edited since the model was loaded.
            resolve_bundled_plugins(self.directory, self.bundle, self.runtime.settings)
            network = encoder.settings.get_spec(role).build(encoder.settings, encoder.get_sizes(modalities, examples))
            weights = load_bundle_weights(self.directory, self.bundle, name)
            self._networks[name] = load_for_inference(network, weights, encoder.device)
        return self._networks[name]

    def create_scorer(self, dataset_directory: Path, dataset: Dataset, clips: Collection[str]) -> Scorer:
        """Create a scorer for `clips` of `dataset`, and extract those of their features that the store lacks."""
        runtime = self.runtime
        videos = VideoSource.from_dataset(dataset_directory, dataset)
        recipes = self.bundle.recipes
        plans = [prepare_for_model(runtime, videos, name, recipe, clips) for name, recipe in recipes.items()]
        with lease_features(runtime, plans):
            extracted = extract_in_process(runtime, plans)
            if extracted.failures:
                raise WorkError("\n".join(extracted.failures.values()))
            features = {name: load_feature_set(runtime.root, ref) for name, ref in extracted.features.items()}
            scorer = Scorer(self, dataset, features, extracted.notes)
        scorer.encoder.read_frames = create_frame_reader(videos.media, videos.frame_rate)
        return scorer


def _restore_runtime(runtime: Runtime, model_directory: Path, bundle: Bundle) -> Runtime:
    """Return `runtime` with the model, video and audio settings of `bundle`, resolved to local files and plugins."""
    settings = runtime.settings
    resolved_plugins = resolve_bundled_plugins(model_directory, bundle, settings)

    model = bundle.model.replace(**_select_plugin_settings(bundle.model, ("reasoner", "predictor"), resolved_plugins))
    text_models = {
        setting: find_text_model(runtime, setting, name, bundle.hashes[name])
        for setting, name in model.get_text_models().items()
    }
    model = model.replace(
        **text_models,
        llm_url=settings.model.llm_url if model.uses_server else None,
        llm_concurrency=settings.model.llm_concurrency,
        llm_timeout=settings.model.llm_timeout,
    )

    video = settings.video
    if "video" in bundle.recipes:
        # Weights files may have moved since training. Their keys are verified, so other weights are still rejected.
        weights_paths = {name: path for name, path in video if name.startswith("weights") and Path(path).exists()}
        backbones = _select_plugin_settings(bundle.video, ("backbone_2d", "backbone_3d"), resolved_plugins)
        video = bundle.video.replace(**weights_paths, **backbones)

    has_local_audio_encoder = Path(settings.audio.encoder).is_dir()
    audio = settings.audio if has_local_audio_encoder else bundle.audio
    is_hub_name = not has_local_audio_encoder and not Path(audio.encoder).is_absolute()
    # `force` is cleared because a retraining that scores its champion has already recomputed the features.
    return runtime.replace(
        settings=settings.replace(video=video, audio=audio, model=model, force=()),
        audio_encoder_key=audio.encoder if is_hub_name else None,
    )


def _select_plugin_settings(
    settings: FrozenModel, names: Sequence[str], resolved_plugins: Mapping[str, str]
) -> dict[str, str]:
    """Return the resolved reference for each of the fields `names` of `settings` whose value is a plugin."""
    values = {name: getattr(settings, name) for name in names}
    return {name: resolved_plugins[value] for name, value in values.items() if value in resolved_plugins}


def _fill_imputed_labels(model: SavedModel, characters: list[Character]) -> list[Character]:
    """Give each unlabelled one of `characters` the imputed label that `model` was trained with, if there is one."""
    scheme = model.vocabulary.scheme.name
    imputed_labels = {}
    if model.bundle.has_lent_types:
        imputed_labels = {character.key: getattr(character, scheme) for character in model.vocabulary.characters}
    return [
        character if getattr(character, scheme) else replace(character, **{scheme: imputed_labels.get(character.key)})
        for character in characters
    ]


class Scorer:
    """A saved `model` with a `dataset` and its features. `notes` tell the user what the dataset lacks.

    `warnings` are the reasoner's, on the latest call of `predict_options`.
    """

    def __init__(self, model: SavedModel, dataset: Dataset, features: FeatureSets, notes: Sequence[str] = ()) -> None:
        bundle = model.bundle
        runtime = model.runtime
        # A model that was trained to forecast never gets context from after the masked span.
        settings = dataset.settings.replace(forecast=dataset.settings.forecast or bundle.dataset.forecast)
        dataset = replace(dataset, settings=settings, characters=_fill_imputed_labels(model, dataset.characters))
        lexicon = Lexicon(model.vocabulary, dataset.characters, dataset.clips.values())
        feature_sets = {name: features.get(name) or FeatureSet(recipe, {}) for name, recipe in bundle.recipes.items()}
        tables = load_feature_tables(runtime, feature_sets)
        self.model = model
        self.dataset = dataset
        self.notes = [*notes, *_list_mismatch_notes(model, dataset, features, lexicon)]
        self.warnings: list[str] = []
        self.encoder = Encoder(lexicon, runtime.settings.model, get_device(runtime), feature_sets, tables)

    @cached_property
    def _saved_predictor(self) -> SavedPredictor:
        modalities = self.model.predictor.modalities
        return SavedPredictor(
            runtime=self.model.runtime,
            dataset=self.dataset,
            encoder=self.encoder,
            modalities=modalities,
            weights_path=self.model.directory / "personality.safetensors",
            load_network=partial(self.model.load_network, "predictor", "personality", self.encoder, modalities),
        )

    def predict_types(self, speakers: Sequence[SpeakerExample]) -> np.ndarray:
        """Return the type probabilities of `speakers`, with shape (speakers, types)."""
        return self.model.trait_estimator.predict_types(self._saved_predictor, speakers)

    def predict_options(self, questions: Sequence[Question], types: Types = "given") -> Scores:
        """Return the option probabilities of `questions`. `types` selects the cast's gold or predicted traits."""
        model = self.model
        if not model.bundle.accuracy:
            raise InputError("this model only predicts personality: its dataset had no questions", model.directory)
        if model.bundle.model.uses_server and not model.runtime.settings.model.uses_server:
            message = f"this model used the server {model.bundle.model.llm_url}, and a saved URL is never contacted"
            raise InputError(
                f"{message}; to send the questions to a server, give --set model.llm_url=URL", model.directory
            )
        view = model.bundle.view
        if model.runtime.settings.anonymize:
            view = view.replace(anonymize=True)
        predicted_traits: CastTraits = {}
        if types == "predicted":
            view = view.replace(personality="predicted")
            predicted_traits = model.trait_estimator.predict_question_traits(self._saved_predictor, questions)
        examples, _ = encode_questions(
            model.runtime, self.encoder, self.dataset, questions, view, predicted_traits, projections=model.projections
        )
        network = model.load_network("reasoner", types, self.encoder, view.modalities, examples)
        scores = predict_option_probabilities(network, examples, questions)
        self.warnings = network.pop_notes()
        return scores


def _list_mismatch_notes(model: SavedModel, dataset: Dataset, features: FeatureSets, lexicon: Lexicon) -> list[str]:
    """List notes on the modalities, characters and traits that `model` expects and `dataset` lacks."""
    view = model.bundle.view
    available = (*dataset.list_text_modalities(), *features)
    notes = [f"The model uses {name}, and this dataset has none." for name in view.modalities if name not in available]
    if dataset.characters and all(lexicon.tags[character.key] == NEW_PERSON for character in dataset.characters):
        notes.append(f"The model {model.name} knows none of this cast: it learned from another show.")
    if view.personality == "given" and dataset.types() and not lexicon.traits.keys() & dataset.types():
        notes.append(f"The model uses {lexicon.scheme.label} traits, and this cast has none.")
    return notes
