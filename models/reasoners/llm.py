"""The zero-shot reasoner: a local generative model's likelihoods, or a vote over a server's replies."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from phmr.corpus.example import Example
from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import Reasoner
from phmr.models.llm import server
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.identity import get_frame_count
from phmr.models.settings import ModelSettings

_LIKELIHOOD_CACHE_FILE = "likelihoods.sqlite"
# Additive smoothing (Jeffreys), so that an option with no votes has a finite logit.
_VOTE_SMOOTHING = 0.5
# A local model takes seconds for each frame on a CPU, and progress is shown between batches.
_FRAME_BATCH_SIZE = 4
# A batch waits for its slowest request, so it has several questions for each connection.
_QUESTIONS_PER_CONNECTION = 8


class LlmReasoner(Reasoner):
    """Scores options with `settings.llm`. Its only state is the temperature, and the model is loaded on first use."""

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        self._counts = Counter[str]()
        if settings.llm_url:
            self.inference_batch_size = _QUESTIONS_PER_CONNECTION * settings.llm_concurrency
        elif "video" in sizes.dense and get_frame_count(settings):
            self.inference_batch_size = _FRAME_BATCH_SIZE

    def score(self, batch: Batch) -> Tensor:
        """Return scores (B, K). A row is -inf if the server gave no valid answer to its question."""
        assert batch.options
        assert batch.cache_directory
        device = self.temperature.device
        if self.settings.llm_url:
            rows = self._ask_server(batch.examples, ContentCache(batch.cache_directory / server.CACHE_FILE))
        else:
            from phmr.models.llm.local import score_examples  # It imports transformers.

            cache = None if batch.is_ad_hoc else ContentCache(batch.cache_directory / _LIKELIHOOD_CACHE_FILE)
            rows = score_examples(batch.examples, self.settings, device, cache)
        option_count = batch.options.mask.shape[1]
        return torch.tensor([row + [0.0] * (option_count - len(row)) for row in rows], device=device)

    def _ask_server(self, examples: Sequence[Example], cache: ContentCache) -> list[list[float]]:
        """Return each option's log vote count. Unparsable replies vote for no answer, which also wins a tie."""
        requests = [server.build_requests(example, self.settings) for example in examples]
        replies = server.fetch_replies([request for group in requests for request in group], self.settings, cache)
        rows = []
        for example, group in zip(examples, requests):
            votes = Counter(server.parse_reply(replies[request.key], request.options) for request in group)
            is_unanswered = votes[None] == max(votes.values())
            self._counts.update(replies=len(group), unparsable=votes[None], questions=1, unanswered=int(is_unanswered))
            scores = [math.log(votes[option] + _VOTE_SMOOTHING) for option in example.options]
            rows.append([-math.inf] * len(scores) if is_unanswered else scores)
        return rows

    def pop_notes(self) -> list[str]:
        """Report the unparsable replies since the last call."""
        counts = self._counts
        self._counts = Counter[str]()
        if not counts["unparsable"]:
            return []
        return [
            f"{counts['unparsable']:,} of {counts['replies']:,} replies were unparsable, so {counts['unanswered']:,} "
            f"of {counts['questions']:,} questions have no answer and count as wrong."
        ]
