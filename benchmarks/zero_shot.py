"""Zero-shot scoring against lm-evaluation-harness: `python -m benchmarks.zero_shot DATASET`.

Both sides have the same model, precision, prompts and scores. It needs the packages `lm-eval` and `accelerate`.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import cyclopts
import torch

from phmr import load_dataset
from phmr.core.devices import select_inference_dtype
from phmr.corpus.records import Dataset
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.models.inputs import Sizes
from phmr.models.llm.identity import identify_model
from phmr.models.llm.local import _load_model, build_prompts
from phmr.models.llm.prompts import normalize_text
from phmr.models.settings import ModelSettings
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions
from phmr.training.settings import View
from phmr.training.text_examples import TextExamples
from phmr.training.trainer import compute_logits

SETTINGS = ModelSettings(reasoner="llm", llm="HuggingFaceTB/SmolLM2-135M-Instruct")
CPU = torch.device("cpu")
MIN_QUESTION_COUNT = 32
BATCH_SIZES = (1, 2, 4, 8, 16)
# Sampling every nth clip covers all shows.
CLIP_STRIDE = 97


def encode_sample(dataset: Dataset, workspace: Path) -> TextExamples:
    """Encode the training questions of a sample of whole clips, so that contexts are shared as in a run."""
    questions_by_clip = defaultdict(list)
    for question in dataset.labelled("train"):
        questions_by_clip[question.clip].append(question)
    questions = []
    for clip_questions in list(questions_by_clip.values())[::CLIP_STRIDE]:
        if len(questions) < MIN_QUESTION_COUNT:
            questions += clip_questions
    lexicon = Lexicon(fit_vocabulary(dataset, 300), dataset.characters, dataset.clips.values())
    runtime = Runtime(root=workspace, settings=RuntimeSettings(model=SETTINGS))
    view = View(modalities=("dialogue", "behavior"))
    return encode_questions(runtime, Encoder(lexicon, SETTINGS, CPU, {}, {}), dataset, questions, view, {})[0]


def measure_cpu_time[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Call `function`, and return its result and the CPU seconds that it took."""
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def compare_with_harness(dataset_directory: Path, workspace: Path) -> Iterator[str]:
    """Time both sides on a sample of the dataset, without loading the model, and yield lines of results."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    examples = encode_sample(load_dataset(dataset_directory), workspace)
    model = _load_model(SETTINGS.llm, identify_model(SETTINGS.llm), CPU)
    network = SETTINGS.get_spec("reasoner").build(SETTINGS, Sizes(0, ()))
    logits, seconds = measure_cpu_time(lambda: compute_logits(network, examples))
    yield f"phmr: {len(examples)} questions in {seconds:.1f} CPU seconds"

    pairs = []
    for example in map(examples.build_example, range(len(examples))):
        prompt, prior_prompt = build_prompts(example, SETTINGS)
        pairs += [(prompt.text, prior_prompt.text, f" {normalize_text(option)}") for option in example.options]
    # The harness also gets each distinct request only once.
    requests = list(dict.fromkeys((prompt, option) for *prompts, option in pairs for prompt in prompts))
    instances = [Instance("loglikelihood", {}, request, 0) for request in requests]
    harness = HFLM(SETTINGS.llm, device="cpu", dtype=select_inference_dtype(CPU))
    harness.loglikelihood(instances[:1], disable_tqdm=True)
    for batch_size in BATCH_SIZES:
        harness.batch_size_per_gpu = batch_size
        results, harness_seconds = measure_cpu_time(lambda: harness.loglikelihood(instances, disable_tqdm=True))
        likelihoods = {request: value for request, (value, _) in zip(requests, results)}
        scores = []
        for prompt, prior_prompt, option in pairs:
            prior = 0 if prompt == prior_prompt else likelihoods[prior_prompt, option]
            scores.append((likelihoods[prompt, option] - prior) / len(model.tokenizer.tokenize(option)))
        difference = (torch.tensor(scores) - logits[logits.isfinite()]).abs().max()
        yield (
            f"lm-evaluation-harness, batch size {batch_size}: {harness_seconds:.1f} CPU seconds, "
            f"{harness_seconds / seconds:.2f}x; scores differ by at most {difference:.1e}"
        )


def main(dataset: Path) -> None:
    """Print the comparison on `dataset`."""
    with tempfile.TemporaryDirectory() as workspace:
        for line in compare_with_harness(dataset, Path(workspace)):
            print(line, flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
