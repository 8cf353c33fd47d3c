"""Jobs: units of work, such as one training, whose results are cached under all that determines them.

`run` and `study` share their results. A job imports torch only in `compute`, so a fully cached run never does.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from phmr.core.errors import Problem, WorkError
from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modalities
from phmr.corpus.settings import SplitSettings
from phmr.corpus.traits import Traits
from phmr.corpus.vocabulary import fit_vocabulary
from phmr.evaluation.audit import Audit, audit_dataset
from phmr.evaluation.metrics import compute_accuracy
from phmr.experiments.cache_keys import CacheKey, get_model_key_inputs
from phmr.experiments.folds import FoldData
from phmr.experiments.results import WEIGHTS_FILE, PredictorResult, ReasonerResult, TrainingHistory
from phmr.experiments.warm_start import WarmStart
from phmr.features.runtime import Runtime
from phmr.features.video_summaries import VideoSummary
from phmr.models.settings import ModelSettings
from phmr.models.spec import Role
from phmr.store.results import RESULT, Ref
from phmr.store.snapshots import load_snapshot
from phmr.training.settings import TrainSettings, View

if TYPE_CHECKING:
    from phmr.experiments.personality import PredictorInputs

_CAST_TRAITS_ADAPTER = TypeAdapter(dict[str, dict[str, Traits]])


class Job(FrozenModel):
    """A unit of work on `fold`, whose result is cached under `key`."""

    fold: FoldData

    @property
    def key(self) -> CacheKey:
        """The cache key, which covers all that determines the result."""
        raise NotImplementedError

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Compute the result, and write it to `output_directory`."""
        raise NotImplementedError

    def run(self, runtime: Runtime) -> Ref:
        """Compute the result unless it is cached, and return its reference. The dependencies must have run."""
        ref = self.key.ref

        def write_result(output_directory: Path) -> None:
            self.compute(runtime, output_directory)
            # Otherwise the result of one version of a plugin could be cached under the key of another.
            if self.key.ref != ref:
                raise WorkError("the model's code was edited while it trained; run this again")

        return runtime.results.ensure(ref, write_result)

    def get_dependencies(self) -> tuple[Job, ...]:
        """Return the jobs whose results this one reads."""
        return ()

    def estimate_seconds(self, runtime: Runtime) -> float:
        """Estimate the duration on one core, if early stopping ends training halfway. Return 0 if it is negligible."""
        return 0.0

    def get_metrics(self, runtime: Runtime) -> dict[str, float]:
        """Return the metrics to log for the stored result. They exclude the test split."""
        return {}


class AuditJob(Job):
    """Audits the dataset under each of `splits`. `reader_findings` are the problems that the reader reported."""

    splits: tuple[SplitSettings, ...]
    videos: dict[str, VideoSummary]
    reader_findings: tuple[Problem, ...]

    @property
    def key(self) -> CacheKey:
        """The cache key of the dataset, its splits, the videos' content and `reader_findings`."""
        inputs = {
            "the tables": self.fold.data,
            "split": [split.normalize() for split in self.splits],
            "the videos": self.videos,
            "the files": [problem.cause for problem in self.reader_findings],
        }
        return CacheKey("audit", inputs)

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Audit the dataset."""
        fold_datasets = [load_snapshot(runtime.root, self.fold.data, split) for split in self.splits]
        audit = audit_dataset(runtime, fold_datasets, self.videos, self.reader_findings)
        (output_directory / RESULT).write_text(audit.model_dump_json(), encoding="utf-8")

    def load_result(self, runtime: Runtime) -> Audit:
        """Load the findings and the leaks."""
        return Audit.model_validate_json(runtime.results.load_json(self.key.ref))


class TokenizerJob(Job):
    """Fits the vocabulary of `fold`."""

    @property
    def key(self) -> CacheKey:
        """The cache key of the fold's vocabulary."""
        return self.fold.vocabulary_key

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Fit the vocabulary."""
        vocabulary = fit_vocabulary(self.fold.load_dataset(runtime), self.fold.vocabulary_size)
        (output_directory / RESULT).write_text(vocabulary.model_dump_json(), encoding="utf-8")


class NetworkJob(Job):
    """A job that trains a network."""

    model: ModelSettings
    train: TrainSettings

    def get_key_inputs(self, role: Role, modalities: Modalities, reads_traits: bool = True) -> dict[str, object]:
        """Return the cache key inputs that all trainings have: the data, the model in `role`, and `train`."""
        return {
            **self.fold.get_key_inputs(modalities, reads_traits),
            **get_model_key_inputs(self.model, role),
            "model.vocabulary_size": self.fold.vocabulary_size,
            "train": self.train,
        }

    def get_dependencies(self) -> tuple[Job, ...]:
        """Return the fold's tokenizer job."""
        return (TokenizerJob(fold=self.fold),)

    def get_weights_path(self, runtime: Runtime) -> Path:
        """Return the path of the trained network's weights."""
        return runtime.results.get_directory(self.key.ref) / WEIGHTS_FILE

    def _estimate_training_seconds(self, role: Role, example_count: int, modalities: Modalities) -> float:
        step_count = example_count * len(modalities) * self.train.epochs / 2
        return 1 + step_count * self.model.get_spec(role).seconds


class PredictorJob(NetworkJob):
    """Trains and tests a personality predictor on `modalities`.

    `unseen` is the index of a part of the cast that is excluded from training, and is the only part tested.
    """

    modalities: Modalities
    unseen: int | None = None

    @property
    def key(self) -> CacheKey:
        """The cache key of the training, with `modalities` and `unseen`."""
        inputs = self.get_key_inputs("predictor", self.modalities)
        return CacheKey("personality", inputs | {"modalities": self.modalities, "unseen": self.unseen})

    def get_inputs(self) -> PredictorInputs:
        """Return the data and the settings to train on. This imports torch."""
        from phmr.experiments.personality import PredictorInputs

        return PredictorInputs(self.fold, self.model, self.train, self.modalities, self.unseen)

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Train and test the predictor."""
        from phmr.experiments.personality import get_trait_estimator

        checkpoint_directory = runtime.results.get_checkpoint_directory(self.key.ref.key)
        get_trait_estimator(self.model).train(runtime, self.get_inputs(), checkpoint_directory, output_directory)

    def load_result(self, runtime: Runtime) -> PredictorResult:
        """Load the training history and the dev and test predictions."""
        return PredictorResult.model_validate_json(runtime.results.load_json(self.key.ref))

    def estimate_seconds(self, runtime: Runtime) -> float:
        """Estimate the duration from the number of clips."""
        clip_count = len(self.fold.load_dataset(runtime).clips)
        return self._estimate_training_seconds("predictor", clip_count, self.modalities)

    def get_metrics(self, runtime: Runtime) -> dict[str, float]:
        """Return the epoch count and the lowest dev loss."""
        return _summarize_history(self.load_result(runtime).trainings[0])


class TypesJob(Job):
    """Predicts the traits of each question's cast with `predictor`, out of sample."""

    predictor: PredictorJob

    @property
    def key(self) -> CacheKey:
        """The cache key, whose inputs are those of `predictor`."""
        return CacheKey("types", self.predictor.key.inputs)

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Predict the traits."""
        from phmr.experiments.personality import get_trait_estimator

        cast_traits = get_trait_estimator(self.predictor.model).predict_out_of_sample(
            runtime,
            self.predictor.get_inputs(),
            weights_path=self.predictor.get_weights_path(runtime),
            checkpoint_directory=runtime.results.get_checkpoint_directory(self.key.ref.key),
        )
        (output_directory / RESULT).write_bytes(_CAST_TRAITS_ADAPTER.dump_json(cast_traits))

    def load_result(self, runtime: Runtime) -> dict[str, dict[str, Traits]]:
        """Load the predicted traits, by question id and then by character key."""
        return _CAST_TRAITS_ADAPTER.validate_json(runtime.results.load_json(self.key.ref))

    def get_dependencies(self) -> tuple[Job, ...]:
        """Return `predictor`."""
        return (self.predictor,)

    def estimate_seconds(self, runtime: Runtime) -> float:
        """Return the estimate for `predictor`, which may be trained again for cross-fitting."""
        return self.predictor.estimate_seconds(runtime)


class ReasonerJob(NetworkJob):
    """Trains and tests a reasoner on `view`, from the weights of `start` if it is set.

    `types` supplies the traits if `view.personality` is "predicted".
    """

    view: View
    types: TypesJob | None = None
    start: WarmStart | None = None

    @property
    def key(self) -> CacheKey:
        """The cache key of the training, with `view`, `types` and `start`."""
        reads_traits = self.view.personality not in ("none", "tags")
        inputs = self.get_key_inputs("reasoner", self.view.modalities, reads_traits)
        inputs["view"] = self.view
        inputs["the predicted types"] = self.types.key.ref if self.types else None
        if self.start:
            inputs["start_from"] = self.start.key
        return CacheKey("train", inputs)

    def compute(self, runtime: Runtime, output_directory: Path) -> None:
        """Train and test the reasoner."""
        from phmr.experiments.reasoning import train_reasoner

        train_reasoner(
            runtime,
            self.fold,
            self.model,
            self.train,
            self.view,
            predicted_traits=self.types.load_result(runtime) if self.types else {},
            start=self.start,
            checkpoint_directory=runtime.results.get_checkpoint_directory(self.key.ref.key),
            output_directory=output_directory,
        )

    def load_result(self, runtime: Runtime) -> ReasonerResult:
        """Load the training history and the dev and test scores."""
        return ReasonerResult.model_validate_json(runtime.results.load_json(self.key.ref))

    def get_dependencies(self) -> tuple[Job, ...]:
        """Return the fold's tokenizer job, and `types` if it is set."""
        dependencies = super().get_dependencies()
        return (*dependencies, self.types) if self.types else dependencies

    def estimate_seconds(self, runtime: Runtime) -> float:
        """Estimate the duration from the number of training questions."""
        question_count = len(self.fold.load_dataset(runtime).labelled("train"))
        return self._estimate_training_seconds("reasoner", question_count, self.view.modalities)

    def get_metrics(self, runtime: Runtime) -> dict[str, float]:
        """Return the epoch count, the lowest dev loss and the accuracy on all labelled dev questions."""
        result = self.load_result(runtime)
        dev_accuracy = compute_accuracy(result.dev[0], self.fold.load_dataset(runtime).labelled("dev"))
        return _summarize_history(result.trainings[0]) | {"dev_accuracy": dev_accuracy}


def _summarize_history(history: TrainingHistory) -> dict[str, float]:
    """Return the epoch count and the lowest dev loss in `history`, or nothing for a model without epochs."""
    if not history.dev_loss:
        return {}
    return {"epochs": len(history.dev_loss), "best_dev_loss": min(history.dev_loss)}
