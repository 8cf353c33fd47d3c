"""The inputs of a report."""

import importlib.metadata
import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from phmr.core.errors import Problem
from phmr.core.text import format_count
from phmr.corpus.records import Dataset
from phmr.experiments.aggregation import PlanResults
from phmr.experiments.attention_traces import AttentionTrace, trace_attention
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.verdicts import Verdict, compute_verdicts
from phmr.features.runtime import Runtime
from phmr.report.thumbnails import Thumbnail, extract_thumbnails
from phmr.store.feature_sets import FeatureSets

_LIBRARIES = ("phmr", "torch", "timm", "pytorchvideo", "transformers", "tokenizers", "numpy", "scikit-learn", "zarr")


@dataclass(frozen=True)
class ReportData:
    """A plan's results and verdicts, the audit's findings, and the test questions for the browser.

    `traces` has the main model's prediction and attention per question. `thumbnails` is keyed by question id.
    """

    results: PlanResults
    verdicts: list[Verdict]
    findings: list[Problem]
    notes: list[str]
    features: FeatureSets
    traces: list[AttentionTrace]
    thumbnails: Mapping[str, list[Thumbnail]]

    @classmethod
    def from_plan(
        cls, runtime: Runtime, plan: ExperimentPlan, media: Mapping[str, Path], failed: Mapping[str, str]
    ) -> ReportData:
        """Load the data of a `plan` whose jobs have run. `failed` maps the key of each failed job to its error."""
        results = PlanResults.gather(runtime, plan, failed)
        features = plan.folds[0].load_feature_sets(runtime, plan.modalities)
        traces = trace_attention(runtime, plan.reasoners[plan.main][0]) if results.reasoners.get(plan.main) else []
        question_ids = {question.id for question in results.questions}
        traces = [trace for trace in traces if trace.question.id in question_ids]
        notes = [
            *results.audit.notes,
            *_iter_data_warnings(results.dataset, features),
            *_iter_at_chance_warnings(results),
            *_iter_reasoner_notes(results),
            *plan.notes,
            *(f"A training failed: {message}" for message in sorted(set(failed.values()))),
        ]
        thumbnails = extract_thumbnails(traces, media, results.dataset.settings.frame_rate)
        return cls(results, compute_verdicts(results), results.audit.findings, notes, features, traces, thumbnails)

    def describe_provenance(self) -> dict[str, str]:
        """Describe the data, settings and library versions that produced the results."""
        plan = self.results.plan
        settings = plan.settings
        fold_count = len(plan.folds)
        if fold_count > 1:
            split = f"{fold_count} folds by group, pooled; tables 1 and 2 show the first"
        elif settings.split.fold is None:
            split = "as defined by the dataset"
        else:
            split = str(settings.split)
        model_settings = (
            settings.model.get_effective_settings("reasoner")
            | settings.model.get_effective_settings("predictor")
            | settings.model.get_text_models()
        )
        feature_keys = {
            f"Features of {modality}": f"{feature_set.recipe}; {feature_set.compute_key()}"
            for modality, feature_set in self.features.items()
        }
        versions = [f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES]
        return {
            "Dataset hash": plan.folds[0].data.key,
            **feature_keys,
            "Seeds": ", ".join(map(str, plan.seeds)),
            "Split": split,
            "dataset.toml": self.results.dataset.settings.model_dump_json(exclude_none=True),
            "Settings: model": json.dumps(model_settings, default=str),
            "Settings: train": settings.train.model_dump_json(),
            "Versions": ", ".join([f"Python {platform.python_version()}", *versions]),
        }


def _iter_data_warnings(dataset: Dataset, features: FeatureSets) -> Iterator[str]:
    if dataset.settings.note:
        yield dataset.settings.note
    for modality, feature_set in features.items():
        blank_count = sum(clip.is_blank for clip in feature_set.clips.values())
        if blank_count:
            yield f"{blank_count} of {len(feature_set.clips)} clips have no {modality}."
        if "(untrained)" in str(feature_set.recipe):
            yield f"The {modality} features come from untrained weights: {feature_set.recipe}."
    generated_count = sum(question.generated for question in dataset.questions)
    if generated_count:
        yield f"{generated_count} of {len(dataset.questions)} questions were generated from notes or scripts, by rule."


def _iter_reasoner_notes(results: PlanResults) -> Iterator[str]:
    for condition, result in results.reasoners.items():
        notes = [note for training in result.trainings for note in training.notes] if result else []
        yield from (f"{condition}, on dev and test: {note}" for note in dict.fromkeys(notes))


def _iter_at_chance_warnings(results: PlanResults) -> Iterator[str]:
    """Yield one warning if any model that sees the question's context is at chance on dev."""
    descriptions = []
    for condition, result in results.reasoners.items():
        if not result or condition.view.context != "own":
            continue
        at_chance_count = sum(not training.learned for training in result.trainings)
        if at_chance_count:
            descriptions.append(f"{condition} ({at_chance_count} of {format_count(len(result.trainings), 'training')})")
    if descriptions:
        fix = "a larger `model.llm`" if results.plan.main.reasoner == "llm" else "more epochs or data, or `best`"
        yield (
            f"Some models didn't learn: {'; '.join(descriptions)}. "
            "Their dev accuracy is not significantly above chance, so comparisons with them are inconclusive. "
            f"Try {fix}."
        )
