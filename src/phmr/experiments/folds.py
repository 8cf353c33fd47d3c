"""References to the stored data of one train, dev and test split."""

from pathlib import Path

from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import Modalities, Modality
from phmr.corpus.records import Dataset
from phmr.corpus.settings import SplitSettings
from phmr.corpus.traits import fit_trait_scheme
from phmr.corpus.vocabulary import Vocabulary
from phmr.experiments.cache_keys import CacheKey
from phmr.features.runtime import Runtime
from phmr.store.feature_sets import FeatureSet, load_feature_set
from phmr.store.results import Ref
from phmr.store.snapshots import load_snapshot


class FoldData(FrozenModel):
    """One `split` of the dataset snapshot `data`, with each dense modality's `features` and a fitted vocabulary.

    `trait_free_key` is a hash of the dataset and its split that excludes the characters' traits.
    `directory` is the dataset's, for a reasoner that reads frames. The keys of `features` cover the videos' content.
    """

    data: Ref
    trait_free_key: str
    split: SplitSettings
    features: dict[Modality, Ref]
    vocabulary_size: int
    directory: Path | None = None

    @property
    def vocabulary_key(self) -> CacheKey:
        """The cache key of the vocabulary, which depends on the dataset, the split and `vocabulary_size`."""
        data_inputs = self.get_key_inputs((), reads_traits=False)
        return CacheKey("tokenizer", data_inputs | {"model.vocabulary_size": self.vocabulary_size})

    def load_dataset(self, runtime: Runtime) -> Dataset:
        """Load the dataset, with its clips assigned to this fold's splits."""
        return load_snapshot(runtime.root, self.data, self.split)

    def load_feature_sets(self, runtime: Runtime, modalities: Modalities) -> dict[Modality, FeatureSet]:
        """Load the feature set of each of `modalities` that has one."""
        return {
            name: load_feature_set(runtime.root, self.features[name]) for name in modalities if name in self.features
        }

    def load_vocabulary(self, runtime: Runtime) -> Vocabulary:
        """Load the vocabulary. The fold's `TokenizerJob` must have run."""
        vocabulary = Vocabulary.model_validate_json(runtime.results.load_json(self.vocabulary_key.ref))
        # Traits are not in its key, so it may have been fitted before a label was edited.
        dataset = self.load_dataset(runtime)
        return vocabulary.replace(characters=tuple(dataset.characters), scheme=fit_trait_scheme(dataset))

    def get_key_inputs(self, modalities: Modalities, reads_traits: bool = True) -> dict[str, object]:
        """Return the cache key inputs of a result that uses `modalities` and, if `reads_traits`, the gold traits."""
        feature_keys = {name: ref.key for name, ref in self.features.items() if name in modalities}
        tables = self.data if reads_traits else self.trait_free_key
        return {"the tables": tables, "split": self.split.normalize(), "the features": feature_keys or None}
