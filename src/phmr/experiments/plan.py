"""The plan of a run or a study: its jobs, and the hypotheses that compare their results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

from phmr.core.errors import InputError, Problem
from phmr.core.hashing import hash_values
from phmr.core.plugins import is_plugin
from phmr.corpus.modalities import Modalities, Modality, format_modalities, is_dense, sort_modalities
from phmr.corpus.records import SPLITS, Dataset
from phmr.corpus.settings import SplitSettings
from phmr.corpus.speakers import UNSEEN_PARTS, SpeakerSplit, split_speakers
from phmr.corpus.splits import assign_splits
from phmr.experiments.conditions import Condition, Hypothesis, PredictorCondition
from phmr.experiments.folds import FoldData
from phmr.experiments.jobs import AuditJob, Job, PredictorJob, ReasonerJob, TokenizerJob, TypesJob
from phmr.experiments.settings import Settings
from phmr.experiments.warm_start import WarmStart
from phmr.features.video_summaries import VideoSummary
from phmr.models.backbones import MEAN_COLOR
from phmr.models.llm.identity import get_frame_count
from phmr.models.settings import ModelSettings
from phmr.store.results import Ref
from phmr.store.snapshots import hash_without_traits
from phmr.training.settings import View

Kind = Literal["run", "study"]

# Up to this many modalities, a study tries every subset. Above it, it tries each alone, each left out, and all.
_MAX_EXHAUSTIVE_MODALITIES = 3
# The tables of the paper that a run reports.
_RUN_TABLES = ("3", "5", "6", "7")
# The margins around the masked span that the controls remove from the context.
_CONTROL_MARGIN_SECONDS = (5.0, 10.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExperimentPlan:
    """The jobs and hypotheses of a run or a study. It computes nothing.

    Attributes:
        settings: The settings, with `model` adapted to the dataset's size and to `start`.
        notes: Messages for the user on what is left out, and why.
        start: The saved model that initializes the main reasoner, if any.
        tables: The names of the tables to report.
        modalities: The requested modalities that the dataset has.
        predictor_modalities: The personality predictor's inputs. It is empty if no predictor can be trained.
        has_future: Whether the context includes what follows the masked span.
        has_unseen_test_cast: Whether no test character speaks in train or dev, in every fold.
        main: The condition of the model that a run saves.
        reasoners: Each condition's jobs, indexed by seed and then by fold.
        predictors: The same for personality predictors. A fold has one job for each held-out part of the cast.
    """

    settings: Settings
    kind: Kind
    notes: tuple[str, ...]
    start: WarmStart | None
    tables: tuple[str, ...]
    folds: tuple[FoldData, ...]
    seeds: tuple[int, ...]
    modalities: Modalities
    predictor_modalities: Modalities
    has_questions: bool
    has_types: bool
    has_future: bool
    has_unseen_test_cast: bool
    main: Condition
    audit: AuditJob
    tokenizers: tuple[TokenizerJob, ...]
    reasoners: Mapping[Condition, list[list[ReasonerJob]]] = field(default_factory=dict)
    predictors: Mapping[PredictorCondition, list[list[PredictorJob]]] = field(default_factory=dict)
    hypotheses: tuple[Hypothesis, ...] = ()

    def list_reasoner_jobs(self) -> list[ReasonerJob]:
        """List the reasoner jobs of every condition, seed and fold."""
        return [job for jobs_by_seed in self.reasoners.values() for job in _flatten_jobs(jobs_by_seed)]

    def list_types_jobs(self) -> list[TypesJob]:
        """List the jobs that predict traits for a reasoner."""
        return list(dict.fromkeys(job.types for job in self.list_reasoner_jobs() if job.types))

    def list_predictor_jobs(self) -> list[PredictorJob]:
        """List the jobs of `predictors`, and those that `list_types_jobs` depend on."""
        jobs = [job for jobs_by_seed in self.predictors.values() for job in _flatten_jobs(jobs_by_seed)]
        jobs += [job.predictor for job in self.list_types_jobs()]
        return list(dict.fromkeys(jobs))

    def get_main_predictor_job(self) -> PredictorJob | None:
        """Return the first job of the predictor on all `predictor_modalities`, or None if the plan lacks it."""
        jobs_by_seed = self.predictors.get(PredictorCondition(self.predictor_modalities, self.has_unseen_test_cast))
        return jobs_by_seed[0][0] if jobs_by_seed else None

    def get_reasoner_job(self, **view_changes: Any) -> ReasonerJob | None:
        """Return the first job of the main condition with `view_changes`, or None if the plan lacks it."""
        jobs_by_seed = self.reasoners.get(self.main.with_view(**view_changes))
        return jobs_by_seed[0][0] if jobs_by_seed else None

    def name_jobs(self) -> dict[str, Job]:
        """Return all jobs by unique display name, dependencies first. Of jobs with equal cache keys, keep the first."""
        jobs_by_name: dict[str, Job] = {}
        seen_refs: set[Ref] = set()
        for name, job in self._iter_named_jobs():
            ref = job.key.ref
            if ref not in seen_refs:
                seen_refs.add(ref)
                # Conditions can print alike, as when a plugin's label equals another job's name.
                jobs_by_name[f"{name} ({ref.key[:8]})" if name in jobs_by_name else name] = job
        return jobs_by_name

    def _iter_named_jobs(self) -> Iterator[tuple[str, Job]]:
        yield "audit", self.audit
        for job in self.tokenizers:
            yield self._format_job_name("tokenizer", job.fold), job
        for job in self.list_predictor_jobs():
            label = f"personality predictor: {format_modalities(job.modalities)}"
            name = self._format_job_name(label, job.fold, job.train.seed)
            yield name if job.unseen is None else f"{name}, held-out part {job.unseen}", job
        for job in self.list_types_jobs():
            yield self._format_job_name("predicted types", job.fold, job.predictor.train.seed), job
        for condition, jobs_by_seed in self.reasoners.items():
            for job in _flatten_jobs(jobs_by_seed):
                yield self._format_job_name(str(condition), job.fold, job.train.seed), job

    def _format_job_name(self, label: str, fold: FoldData, seed: int | None = None) -> str:
        """Append `seed` and the index of `fold` to `label`, each only if the plan has several."""
        name = label
        if seed is not None and len(self.seeds) > 1:
            name += f", seed {seed}"
        if len(self.folds) > 1:
            name += f", fold {fold.split.fold}"
        return name

    def create_reasoner_jobs(self, condition: Condition) -> list[list[ReasonerJob]]:
        """Create the jobs of `condition`, indexed by seed and then by fold. The plan need not include it."""
        model = self.settings.model.replace(reasoner=condition.reasoner)
        train_settings = self.settings.get_train_settings(condition.reasoner)
        start = self.start if condition.reasoner == self.main.reasoner else None

        def create_job(fold: FoldData, seed: int) -> ReasonerJob:
            types_job = None
            if condition.view.personality == "predicted":
                predictor_job = self._create_predictor_job(fold, seed, self.predictor_modalities)
                types_job = TypesJob(fold=fold, predictor=predictor_job)
            train = train_settings.replace(seed=seed)
            return ReasonerJob(fold=fold, model=model, train=train, view=condition.view, types=types_job, start=start)

        return [[create_job(fold, seed) for fold in self.folds] for seed in self.seeds]

    def create_predictor_jobs(self, modalities: Modalities, hold_out: bool = False) -> list[list[PredictorJob]]:
        """Create the jobs of a predictor on `modalities`, indexed by seed and then by fold.

        With `hold_out`, each fold has a job for each part of the cast, which is excluded from training and tested.
        """
        held_out_parts = range(UNSEEN_PARTS) if hold_out else [None]
        return [
            [self._create_predictor_job(fold, seed, modalities, part) for fold in self.folds for part in held_out_parts]
            for seed in self.seeds
        ]

    def _create_predictor_job(
        self, fold: FoldData, seed: int, modalities: Modalities, unseen: int | None = None
    ) -> PredictorJob:
        train = self.settings.train.replace(seed=seed)
        return PredictorJob(fold=fold, model=self.settings.model, train=train, modalities=modalities, unseen=unseen)


def _flatten_jobs[AnyJob: Job](jobs_by_seed: Sequence[Sequence[AnyJob]]) -> list[AnyJob]:
    return [job for fold_jobs in jobs_by_seed for job in fold_jobs]


def list_fold_splits(settings: Settings, kind: Kind) -> list[SplitSettings]:
    """List the split of each fold: `study.folds` of them in a cross-validated study, and otherwise `settings.split`."""
    fold_count = settings.study.folds if kind == "study" else 0
    return [SplitSettings(folds=fold_count, fold=index) for index in range(fold_count)] or [settings.split]


def list_model_settings(settings: Settings, kind: Kind) -> list[ModelSettings]:
    """List the settings of each reasoner that a run or a study includes, the main one first."""
    baselines = settings.study.models if kind == "study" and "4" in settings.study.tables else ()
    return [settings.model.replace(reasoner=name) for name in dict.fromkeys([settings.model.reasoner, *baselines])]


def build_plan(
    settings: Settings,
    kind: Kind,
    dataset: Dataset,
    data: Ref,
    features: Mapping[Modality, Ref],
    *,
    notes: Sequence[str] = (),
    reader_findings: Sequence[Problem] = (),
    start: WarmStart | None = None,
    videos: Mapping[str, VideoSummary] | None = None,
    directory: Path | None = None,
) -> ExperimentPlan:
    """Plan a run or a study of `dataset`, whose snapshot is `data` and whose feature sets are `features`.

    `notes` precede the plan's own. `reader_findings` and `videos` go to the audit. `start` initializes the reasoner.
    `directory` is the dataset's, from which frames are read.
    """
    reads_frames = "video" in features and any(map(get_frame_count, list_model_settings(settings, kind)))
    settings, settings_notes = _adapt_model_settings(settings, len(dataset.questions), start)
    splits = list_fold_splits(settings, kind)
    fold_datasets = [assign_splits(dataset, split) for split in splits]
    speaker_splits = [split_speakers(fold_dataset) for fold_dataset in fold_datasets]
    content_key = hash_without_traits(dataset)
    folds = tuple(
        FoldData(
            data=data.replace(cached=False),
            trait_free_key=hash_values(content_key, [clip.split for clip in fold_dataset.clips.values()]),
            split=split,
            features=dict(features),
            vocabulary_size=settings.model.vocabulary_size,
            directory=directory if reads_frames else None,
        )
        for split, fold_dataset in zip(splits, fold_datasets)
    )

    available = (*fold_datasets[0].list_text_modalities(), *features)
    missing = [name for name in settings.modalities if name not in available]
    modality_notes = [f"The dataset has no {name}, so {name} is left out." for name in missing]
    modality_notes += _list_llm_notes(settings, kind, has_video=bool(features or videos or dataset.settings.features))
    # With no context at all, an empty stream still lets the options be scored.
    modalities = sort_modalities(name for name in available if name in settings.modalities) or ("dialogue",)
    has_types = bool(fold_datasets[0].types())
    predictor_modalities, predictor_notes = _select_predictor_modalities(
        settings, modalities, available, has_types, speaker_splits
    )

    anonymize = settings.anonymize and settings.model.get_spec("reasoner").reads == "examples"
    if settings.anonymize and not anonymize:
        if any(model.get_spec("reasoner").reads == "examples" for model in list_model_settings(settings, kind)):
            raise InputError("anonymize=true needs a model.reasoner that reads examples, such as llm or transformer")
        settings_notes.append("`anonymize` has no effect on a reasoner that doesn't read examples.")
    main_view = View(modalities=modalities, personality="given" if has_types else "none", anonymize=anonymize)
    seed_count = settings.study.seeds if kind == "study" else 1
    empty_plan = ExperimentPlan(
        settings=settings,
        kind=kind,
        notes=(*notes, *settings_notes, *modality_notes, *predictor_notes),
        start=start,
        tables=settings.study.tables if kind == "study" else _RUN_TABLES,
        folds=folds,
        seeds=tuple(range(settings.train.seed, settings.train.seed + seed_count)),
        modalities=modalities,
        predictor_modalities=predictor_modalities,
        has_questions=bool(dataset.questions),
        has_types=has_types,
        has_future=not dataset.settings.forecast,
        has_unseen_test_cast=all(speaker_split.has_unseen_test_cast for speaker_split in speaker_splits),
        main=Condition(settings.model.reasoner, settings.model.get_spec("reasoner").label, main_view),
        audit=AuditJob(
            fold=folds[0], splits=tuple(splits), videos=dict(videos or {}), reader_findings=tuple(reader_findings)
        ),
        tokenizers=tuple(TokenizerJob(fold=fold) for fold in folds),
    )
    return _ConditionPlanner(empty_plan, fold_datasets).complete_plan()


def _adapt_model_settings(
    settings: Settings, question_count: int, start: WarmStart | None
) -> tuple[Settings, list[str]]:
    """Adapt `settings.model` to `question_count` and to `start`. Also return a note for each change."""
    notes = []
    model = settings.model.adapt_to_question_count(question_count)
    if model != settings.model and settings.model.uses_frozen_features("reasoner"):
        notes.append(
            f"With over {model.many_questions:,} questions (`model.many_questions`), the options are read "
            "by the small line encoder alone."
        )
    if start:
        model = start.extend_settings(model)
        notes.append(f"The reasoner starts from the weights of model {start.directory.name}.")
    return settings.replace(model=model), notes


def _list_llm_notes(settings: Settings, kind: Kind, *, has_video: bool) -> list[str]:
    """List a note on what the `llm` reasoner reads of the video, if the plan has that reasoner."""
    models = [model for model in list_model_settings(settings, kind) if model.reasoner == "llm"]
    if not models or not has_video:
        return []
    frame_count = get_frame_count(models[0])
    if frame_count:
        return [f"The LLM reads up to {frame_count} frames of the visible video, and no audio or feature rows."]
    hint = " A server gets frames if `model.llm_frames` is set." if models[0].llm_url else ""
    return [f"The LLM reads text only, so it ignores video and audio.{hint}"]


def _select_predictor_modalities(
    settings: Settings,
    modalities: Modalities,
    available: Modalities,
    has_types: bool,
    speaker_splits: Sequence[SpeakerSplit],
) -> tuple[Modalities, list[str]]:
    """Select the predictor's inputs among `modalities`. If it cannot be trained, return none, and a note on why."""
    accepts_dense = not settings.model.uses_frozen_features("predictor") and settings.video.backbone_2d != MEAN_COLOR
    selected = tuple(name for name in modalities if name == "dialogue" or (accepts_dense and is_dense(name)))
    if settings.types_from:
        return (), []
    if not has_types:
        return (), ["No character has a type, so personality is left out."]
    if not selected and "dialogue" in available:
        return (), ["Types aren't predicted: that needs dialogue, which `modalities` leaves out."]
    if not selected or not all(speaker_split.is_possible for speaker_split in speaker_splits):
        return (), ["Types aren't predicted: that needs speakers with types in the dialogue of every split."]
    return selected, []


def _list_modality_subsets(modalities: Modalities) -> list[Modalities]:
    """List the subsets of `modalities` that a study compares, smallest first."""
    count = len(modalities)
    sizes = range(1, count + 1) if count <= _MAX_EXHAUSTIVE_MODALITIES else (1, count - 1, count)
    return [subset for size in sizes for subset in combinations(modalities, size)]


class _ConditionPlanner:
    """Collects the conditions and hypotheses for a `plan` that has none yet. Tables list them in the order added."""

    def __init__(self, plan: ExperimentPlan, fold_datasets: Sequence[Dataset]) -> None:
        self.plan = plan
        self.fold_datasets = fold_datasets
        self.notes = list(plan.notes)
        self.reasoners: dict[Condition, list[list[ReasonerJob]]] = {}
        self.predictors: dict[PredictorCondition, list[list[PredictorJob]]] = {}
        self.hypotheses: list[Hypothesis] = []
        self.reasoner_by_label = {plan.main.model: plan.main.reasoner}

    def complete_plan(self) -> ExperimentPlan:
        """Return a copy of `plan` with its conditions and hypotheses."""
        if not self.plan.has_questions:
            self._plan_predictor_only()
        elif self.plan.kind == "run":
            self._plan_run()
        else:
            self._plan_study()
        return replace(
            self.plan,
            notes=tuple(self.notes),
            reasoners=self.reasoners,
            predictors=self.predictors,
            hypotheses=tuple(self.hypotheses),
        )

    def _plan_predictor_only(self) -> None:
        modalities = self.plan.predictor_modalities
        if not modalities:
            raise InputError("with no questions only a personality predictor can be trained, from dialogue with types")
        for subset in _list_modality_subsets(modalities) if self.plan.kind == "study" else [modalities]:
            self._add_predictor(subset)
        if self._can_hold_out_characters():
            self._add_predictor(modalities, hold_out=True)

    def _plan_run(self) -> None:
        if not self.plan.settings.controls:
            self._compare_with_longest_option()
            self.notes.append("With controls=false, no ablation and no personality predictor is trained.")
            return
        self._compare_with_shortcuts()
        self._compare_with_no_personality([self.plan.modalities])
        self._compare_with_predicted_types([self.plan.modalities])
        if self.plan.main.reasoner == "llm":
            self._compare_with_anonymized_names()
        if self.plan.predictor_modalities:
            self._add_predictor(self.plan.predictor_modalities)

    def _plan_study(self) -> None:
        tables = self.plan.tables
        modalities = self.plan.modalities
        each_and_all = [subset for subset in _list_modality_subsets(modalities) if len(subset) in (1, len(modalities))]
        if "4" in tables:
            self._compare_models()
            self._compare_modalities()
        if "5" in tables or "person" in tables:
            self._compare_with_no_personality(each_and_all if "5" in tables else [modalities])
        if "6" in tables:
            for subset in _list_modality_subsets(self.plan.predictor_modalities):
                self._add_predictor(subset)
        if "7" in tables or "person" in tables:
            self._compare_with_predicted_types(each_and_all if "7" in tables else [modalities])
        if "controls" in tables:
            self._compare_with_shortcuts()
            self._add_context_controls()
            self._add_predictor_controls()
        if "controls" in tables or "person" in tables:
            self._add_person_controls()

    def _add_reasoner(self, reasoner: str | None = None, **view_changes: Any) -> Condition:
        """Add and return the main condition, with another `reasoner` or with `view_changes`."""
        reasoner = reasoner or self.plan.main.reasoner
        label = self.plan.settings.model.replace(reasoner=reasoner).get_spec("reasoner").label
        label_owner = self.reasoner_by_label.setdefault(label, reasoner)
        if label_owner != reasoner:
            raise InputError(
                f"{label_owner} and {reasoner} would both be {label} in the tables; give one another `label`"
            )
        condition = Condition(reasoner, label, self.plan.main.view.replace(**view_changes))
        if condition not in self.reasoners:
            self.reasoners[condition] = self.plan.create_reasoner_jobs(condition)
        return condition

    def _add_predictor(self, modalities: Modalities, hold_out: bool = False) -> None:
        condition = PredictorCondition(modalities, unseen=hold_out or self.plan.has_unseen_test_cast)
        self.predictors[condition] = self.plan.create_predictor_jobs(modalities, hold_out)

    def _add_hypothesis(self, text: str, control: Condition | str, question: str | None = None) -> None:
        """Add the hypothesis that the main condition outperforms `control`."""
        self.hypotheses.append(Hypothesis(text, self._add_reasoner(), control, question))

    def _compare_with_longest_option(self) -> None:
        self._add_hypothesis(
            "The model, against the longest option", "longest", "Does it beat picking the longest option?"
        )

    def _compare_with_shortcuts(self) -> None:
        self._compare_with_longest_option()
        self._compare_with_answer_only(
            "Context", self.plan.modalities, "Does the context help, beyond the options' wording?"
        )

    def _compare_with_answer_only(self, subject: str, modalities: Modalities, question: str | None = None) -> None:
        # Neither side has personality, so that its gain is not attributed to the context.
        with_context = self._add_reasoner(modalities=modalities, personality="none")
        answer_only = self._add_reasoner(context="none", personality="none")
        self.hypotheses.append(Hypothesis(f"{subject}, against options only", with_context, answer_only, question))

    def _compare_models(self) -> None:
        main = self.plan.main
        study_models = self.plan.settings.study.models
        if any(is_plugin(name) and name != main.reasoner for name in study_models):
            self.notes.append(f"A comparison that names no model is of {main.model}, which is `model.reasoner`.")
        for reasoner in dict.fromkeys([*study_models, main.reasoner]):
            for subset in _list_modality_subsets(self.plan.modalities):
                self._add_reasoner(reasoner, modalities=subset)
            control = self._add_reasoner(reasoner)
            if control != main:
                involves_plugin = is_plugin(reasoner) or is_plugin(main.reasoner)
                question = f"Does it beat {control.model}?" if involves_plugin else None
                self._add_hypothesis(f"{main.model}, against {control.model}", control, question)

    def _compare_modalities(self) -> None:
        if len(self.plan.modalities) < 2:
            return
        for name in self.plan.modalities:
            remaining = tuple(other for other in self.plan.modalities if other != name)
            question = f"Does {name} add to the rest?" if is_dense(name) else None
            control = self._add_reasoner(modalities=remaining)
            self._add_hypothesis(f"{name.capitalize()}, added to {format_modalities(remaining)}", control, question)
            self._compare_with_answer_only(f"{name.capitalize()} alone", (name,))

    def _compare_with_no_personality(self, modality_subsets: Sequence[Modalities]) -> None:
        if not self.plan.has_types:
            return
        for subset in modality_subsets:
            self._add_reasoner(modalities=subset)
            self._add_reasoner(modalities=subset, personality="none")
        control = self._add_reasoner(personality="none")
        self._add_hypothesis("Personality, against none", control, "Does knowing personality help?")

    def _compare_with_predicted_types(self, modality_subsets: Sequence[Modalities]) -> None:
        if not self.plan.predictor_modalities:
            return
        for subset in modality_subsets:
            self._add_reasoner(modalities=subset)
            self._add_reasoner(modalities=subset, personality="predicted")
        predicted = self._add_reasoner(personality="predicted")
        no_personality = self._add_reasoner(personality="none")
        self._add_hypothesis("Given types, against predicted ones", predicted)
        self.hypotheses.append(Hypothesis("Predicted types, against none", predicted, no_personality))

    def _add_person_controls(self) -> None:
        """Separate three sources of information on a person that are easily confounded: type, identity and lines."""
        if self.plan.has_types:
            name_tags = self._add_reasoner(personality="tags")
            self._add_hypothesis("Types, against name tags alone", name_tags)
            self._add_hypothesis("True types, against shuffled ones", self._add_reasoner(personality="shuffled"))
            no_personality = self._add_reasoner(personality="none")
            self.hypotheses.append(Hypothesis("Name tags, against none", name_tags, no_personality))
        if any(question.person for question in self.fold_datasets[0].questions):
            control = self._add_reasoner(context="others")
            self._add_hypothesis("The person's own visible lines, added to the others'", control)

    def _add_context_controls(self) -> None:
        if self._has_several_clips_per_split():
            self._add_hypothesis("The clip's own context, against another's", self._add_reasoner(context="other"))
        else:
            self.notes.append("A split has questions on one clip only, so another clip's context can't be tried.")
        if self.plan.has_future:
            self._add_hypothesis("The future, added to the past", self._add_reasoner(context="past"))
            self._add_hypothesis("The past, added to the future", self._add_reasoner(context="future"))
        if self.plan.settings.model.get_spec("reasoner").reads == "examples":
            self._compare_with_anonymized_names()
        for seconds in _CONTROL_MARGIN_SECONDS:
            self._add_hypothesis(f"Context within {seconds:g} s of the present", self._add_reasoner(margin=seconds))

    def _compare_with_anonymized_names(self) -> None:
        """Test whether a pretrained model relies on what it remembers of the show."""
        if self.plan.main.view.anonymize:
            return
        control = self._add_reasoner(anonymize=True)
        self._add_hypothesis("Real names, against anonymized ones", control, "Does it rely on knowing the names?")

    def _add_predictor_controls(self) -> None:
        modalities = self.plan.predictor_modalities
        if not modalities:
            return
        self._add_predictor(modalities)
        if self._can_hold_out_characters():
            self._add_predictor(modalities, hold_out=True)
        elif not self.plan.has_unseen_test_cast:
            self.notes.append("Too few characters with types speak in each split to leave some out of training.")

    def _has_several_clips_per_split(self) -> bool:
        """Return whether every split of every fold has questions on more than one clip."""
        return all(
            len({question.clip for question in dataset.labelled(split)}) > 1
            for dataset in self.fold_datasets
            for split in SPLITS
        )

    def _can_hold_out_characters(self) -> bool:
        """Return whether a study needs to hold out characters to test on unseen ones, and has enough of them."""
        if self.plan.kind != "study" or self.plan.has_unseen_test_cast:
            return False
        return all(
            split_speakers(dataset, part).is_possible for dataset in self.fold_datasets for part in range(UNSEEN_PARTS)
        )
