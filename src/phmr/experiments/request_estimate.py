"""Counts the requests and tokens that pending jobs would send to a server, without sending or storing anything."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from phmr.corpus.example import Example
from phmr.corpus.records import Dataset
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.experiments.jobs import ReasonerJob
from phmr.features.runtime import Runtime
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.identity import get_frame_count
from phmr.models.llm.server import CACHE_FILE, TOKENS_PER_IMAGE, build_requests
from phmr.store.feature_sets import FeatureSets
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions
from phmr.training.text_examples import TextExamples, create_frame_reader

# Prompts don't use the lexicon's WordPiece tokens, so a small vocabulary does.
_VOCABULARY_SIZE = 300


@dataclass(frozen=True)
class RequestEstimate:
    """The uncached `requests`, and their approximate prompt `tokens`. If not `is_exact`, both are upper bounds."""

    requests: int
    tokens: int
    is_exact: bool


def estimate_requests(
    runtime: Runtime, jobs: Sequence[tuple[ReasonerJob, Dataset]], features: FeatureSets, media: Mapping[str, Path]
) -> RequestEstimate:
    """Count the distinct requests of `jobs`, each with its fold's dataset. `features` omits any that are pending.

    Predicted types and frames are unknown until their stages have run, so no request with them is assumed to be cached.
    """
    tokens_by_key: dict[str, int] = {}
    is_exact = True
    lexicons: dict[int, Lexicon] = {}
    for job, dataset in jobs:
        if id(dataset) not in lexicons:
            vocabulary = fit_vocabulary(dataset, _VOCABULARY_SIZE)
            lexicons[id(dataset)] = Lexicon(vocabulary, dataset.characters, dataset.clips.values())
        has_pending_video = "video" in job.view.modalities and "video" not in features
        pending_frame_count = get_frame_count(job.model) if has_pending_video and job.view.context != "none" else 0
        has_pending_types = job.types is not None and not runtime.results.has(job.types.key.ref)
        has_unknown_inputs = has_pending_types or pending_frame_count > 0
        is_exact = is_exact and not has_unknown_inputs
        key_prefix = job.key.ref.key if has_unknown_inputs else ""
        if has_pending_types:
            job = job.replace(view=job.view.replace(personality="given"), types=None)
        for example in _iter_examples(runtime, job, dataset, lexicons[id(dataset)], features, media):
            for request in build_requests(example, job.model):
                key = key_prefix + example.id + request.key if has_unknown_inputs else request.key
                tokens_by_key[key] = request.estimated_tokens + TOKENS_PER_IMAGE * pending_frame_count
    cached_keys = ContentCache(runtime.llm_cache_directory / CACHE_FILE).load(tokens_by_key)
    token_counts = [count for key, count in tokens_by_key.items() if key not in cached_keys]
    return RequestEstimate(len(token_counts), sum(token_counts), is_exact)


def _iter_examples(
    runtime: Runtime,
    job: ReasonerJob,
    dataset: Dataset,
    lexicon: Lexicon,
    features: FeatureSets,
    media: Mapping[str, Path],
) -> Iterator[Example]:
    """Yield the dev and test examples of `job`. Their feature rows, which no prompt uses, are zeros."""
    features = {name: feature_set for name, feature_set in features.items() if name in job.view.modalities}
    tables = {name: torch.zeros(1, 1).expand(1 + feature_set.rows, 1) for name, feature_set in features.items()}
    encoder = Encoder(lexicon, job.model, torch.device("cpu"), features, tables)
    encoder = replace(encoder, read_frames=create_frame_reader(media, dataset.settings.frame_rate))
    predicted_traits = job.types.load_result(runtime) if job.types else {}
    for split in ("dev", "test"):
        questions = dataset.labelled(split)
        examples, _ = encode_questions(runtime, encoder, dataset, questions, job.view, predicted_traits, job.train.seed)
        assert isinstance(examples, TextExamples)
        yield from map(examples.build_example, range(len(examples)))
