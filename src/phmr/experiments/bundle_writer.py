"""Saves the trained networks of a run as a bundle."""

import json
import shutil
from functools import partial
from pathlib import Path

import safetensors.numpy

from phmr.core.hashing import hash_file, hash_values
from phmr.core.plugins import parse_references
from phmr.corpus.fingerprint import hash_splits, sample_texts
from phmr.corpus.records import SPLITS, Dataset
from phmr.corpus.vocabulary import Lexicon
from phmr.evaluation.metrics import compute_accuracy
from phmr.experiments.bundle import DEV_SCORES_FILE, DEV_SPEAKERS_FILE, FORMAT, Bundle, BundledPredictor
from phmr.experiments.bundled_plugins import copy_plugin_sources
from phmr.experiments.cache_keys import CacheKey
from phmr.experiments.jobs import PredictorJob, ReasonerJob
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.provenance import PASSAGES_FILE, Provenance
from phmr.experiments.results import PROJECTIONS_FILE
from phmr.features.runtime import Runtime
from phmr.features.settings import AudioSettings
from phmr.features.text.model_identity import identify_text_model, pin_model_name, record_model_directory
from phmr.models.llm.prompts import get_template
from phmr.models.settings import ModelSettings
from phmr.store.results import Ref

_MODEL_NAME_LENGTH = 12


def _get_network_jobs(plan: ExperimentPlan) -> dict[str, ReasonerJob | PredictorJob]:
    """Return the jobs whose networks the bundle holds, by the stem of each one's weights file."""
    jobs = {
        "given": plan.get_reasoner_job(),
        "predicted": plan.get_reasoner_job(personality="predicted"),
        "personality": plan.get_main_predictor_job(),
    }
    return {name: job for name, job in jobs.items() if job}


def build_bundle_key(runtime: Runtime, plan: ExperimentPlan) -> CacheKey:
    """Build the bundle's cache key. It includes the weights' hashes, so retraining never changes a saved model."""
    dependencies: dict[str, object] = {"its format": FORMAT, "the audit": plan.audit.key.ref}
    for name, job in _get_network_jobs(plan).items():
        weights_path = job.get_weights_path(runtime)
        dependencies[f"{name}.safetensors"] = (job.key.ref.key, weights_path.exists() and hash_file(weights_path))
    return CacheKey("bundle", dependencies)


def get_model_name(ref: Ref) -> str:
    """Return the registry name of the bundle `ref`."""
    return ref.key[:_MODEL_NAME_LENGTH]


def save_bundle(runtime: Runtime, plan: ExperimentPlan, dataset_name: str) -> Ref:
    """Save the main model of `plan`, and mark it as the latest."""
    registry = runtime.registry
    ref = build_bundle_key(runtime, plan).ref
    model_name = get_model_name(ref)
    write_files = partial(_write_bundle, runtime, plan, dataset_name)
    saved_ref = runtime.results.ensure(ref, write_files, registry.root / model_name)
    registry.mark_latest(model_name)
    model = plan.settings.model
    text_models = model.get_text_models() if plan.has_questions else model.get_text_models("predictor")
    for name in text_models.values():
        record_model_directory(runtime, name)
    return saved_ref


def _make_weights_absolute(weights: str) -> str:
    """Make `weights` absolute if it is an existing path, so that the bundle loads from any working directory."""
    is_path = weights not in ("pretrained", "untrained") and Path(weights).exists()
    return str(Path(weights).absolute()) if is_path else weights


def _summarize_predictor(runtime: Runtime, plan: ExperimentPlan) -> BundledPredictor | None:
    """Build the metadata of the main predictor of `plan`. Return None if it has no predictor."""
    job = plan.get_main_predictor_job()
    if not job:
        return None
    from phmr.experiments.personality import get_trait_estimator  # It imports torch.

    trains_on_dev = "dev" in get_trait_estimator(job.model).training_splits
    result = job.load_result(runtime)
    clips = job.fold.load_dataset(runtime).clips.values()
    leaked_groups = plan.audit.load_result(runtime).leaks[0].groups
    return BundledPredictor(
        modalities=job.modalities,
        usual=result.trainings[0].usual,
        prior=result.trainings[0].prior,
        metrics=result.exclude_groups(leaked_groups).compute_metrics()[0],
        met_strangers=plan.has_unseen_test_cast,
        dev_clips=tuple(clip.name for clip in clips if clip.split == "dev" and trains_on_dev),
    )


def _pin_model_settings(model: ModelSettings, has_reasoner: bool) -> ModelSettings:
    """Pin the revisions of the text models in `model`, and reset its reasoner to the default if none was trained."""
    if not has_reasoner:
        model = model.replace(reasoner=ModelSettings().reasoner)
    if model.reasoner == "llm":
        model = model.replace(llm_prompt=get_template(model))
    return model.replace(**{setting: pin_model_name(name) for setting, name in model.get_text_models().items()})


def _write_bundle(runtime: Runtime, plan: ExperimentPlan, dataset_name: str, directory: Path) -> None:
    """Write all files of the bundle for the first fold of `plan` to `directory`."""
    fold = plan.folds[0]
    dataset = fold.load_dataset(runtime)
    vocabulary = fold.load_vocabulary(runtime)
    reasoner_job = plan.get_reasoner_job()
    reasoner_result = reasoner_job.load_result(runtime) if reasoner_job else None
    view = plan.main.view if reasoner_job else plan.main.view.replace(modalities=plan.predictor_modalities)
    features = fold.load_feature_sets(runtime, view.modalities)

    model = _pin_model_settings(plan.settings.model, has_reasoner=reasoner_job is not None)
    video = plan.settings.video
    audio = AudioSettings()
    if "audio" in features:
        audio = AudioSettings(encoder=pin_model_name(plan.settings.audio.encoder))
    backbones = [choice.name for choice in video.list_backbones()] if "video" in features else []
    references = parse_references([model.reasoner, model.predictor, *backbones])
    plugins = {reference.text: reference.load() for reference in references}

    accuracy = {}
    if reasoner_result:
        leaks = plan.audit.load_result(runtime).leaks[0]
        for split in SPLITS[1:]:
            scores = getattr(reasoner_result, split)[0]
            accuracy[split] = compute_accuracy(scores, leaks.select_questions(dataset, split))
    train_clips = [clip for clip in dataset.clips.values() if clip.split == "train"]
    bundle = Bundle(
        video=video.replace(
            weights_2d=_make_weights_absolute(video.weights_2d), weights_3d=_make_weights_absolute(video.weights_3d)
        ),
        audio=audio,
        model=model,
        train=plan.settings.train,
        split=fold.split,
        dataset=dataset.settings,
        view=view,
        recipes={modality: feature_set.recipe for modality, feature_set in features.items()},
        predictor=_summarize_predictor(runtime, plan),
        accuracy=accuracy,
        hashes={
            "tables": fold.data.key,
            **{f"{modality} features": fold.features[modality].key for modality in features},
            **{name: identify_text_model(name) for name in model.get_text_models().values()},
            **{name: plugin.code_hash for name, plugin in plugins.items()},
        },
        trained_groups=sorted({clip.group for clip in train_clips}),
        trained_clips=[clip.name for clip in train_clips],
        sample=sample_texts(dataset),
        dataset_name=dataset_name,
        started_from=plan.start and plan.start.directory.name,
        earlier_samples=plan.start.samples if plan.start else (),
        has_lent_types=bool(plan.settings.types_from),
    )
    (directory / "bundle.json").write_text(bundle.model_dump_json(indent=1), encoding="utf-8")
    (directory / "vocabulary.json").write_text(vocabulary.model_dump_json(), encoding="utf-8")
    (directory / "tokenizer.json").write_text(Lexicon(vocabulary, ()).tokenizer.to_str(), encoding="utf-8")
    _write_passage_hashes(plan, dataset, directory)
    _copy_weights(runtime, plan, directory)
    copy_plugin_sources(plugins.values(), directory)

    # Promotion compares these dev predictions when it does not run the model.
    if (plugins or model.uses_server) and reasoner_result:
        dev_scores = {
            hash_values(question): reasoner_result.dev[0][question.id] for question in dataset.labelled("dev")
        }
        (directory / DEV_SCORES_FILE).write_text(json.dumps(dev_scores))
    predictor_job = plan.get_main_predictor_job()
    if predictor_job and not plan.has_questions:
        dev_speakers = [speaker.model_dump() for speaker in predictor_job.load_result(runtime).dev]
        (directory / DEV_SPEAKERS_FILE).write_text(json.dumps(dev_speakers))


def _write_passage_hashes(plan: ExperimentPlan, dataset: Dataset, directory: Path) -> None:
    """Write the passage hashes of each split of `dataset`, and those inherited from a warm start, to `directory`."""
    hashes = hash_splits(dataset)
    if plan.start:
        hashes["inherited"] = Provenance(plan.start.directory).get_hashes("train", "dev", "inherited")
    (directory / PASSAGES_FILE).write_bytes(safetensors.numpy.save(hashes))


def _copy_weights(runtime: Runtime, plan: ExperimentPlan, directory: Path) -> None:
    """Copy the networks' weights, and any cross-modal projections of the reasoner, to `directory`."""
    for name, job in _get_network_jobs(plan).items():
        shutil.copyfile(job.get_weights_path(runtime), directory / f"{name}.safetensors")
    reasoner_job = plan.get_reasoner_job()
    if reasoner_job:
        projections_path = reasoner_job.get_weights_path(runtime).with_name(PROJECTIONS_FILE)
        if projections_path.exists():
            shutil.copyfile(projections_path, directory / PROJECTIONS_FILE)
