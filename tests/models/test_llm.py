"""The `llm` reasoner: its prompts, its local likelihoods, and its requests to a server."""

import io
import json
import random
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from phmr.core.errors import InputError, TransientError, WorkError
from phmr.corpus.example import Example, VisibleFrame, VisibleLine
from phmr.corpus.hiding import is_masked
from phmr.corpus.modalities import MODALITIES
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.evaluation.metrics import score_prediction, select_answer
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.models.llm import local, server
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.prompts import render_prompt
from phmr.models.settings import ModelSettings
from phmr.stages.settings import load_settings
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.recipe import Part, Recipe
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions, predict_option_probabilities
from phmr.training.settings import View
from phmr.training.text_examples import create_frame_reader

from fixtures import run_ffmpeg, wait_until
from llm_fixtures import answer_with_last_option, make_completion

CPU = torch.device("cpu")
CAST = [Character("Ann", "ENFP"), Character("Bo", "ISTJ")]
OPTIONS = ("Ann waves.", "Ann hugs Bo.", "Ann sits.")
QUESTION = Question("q", "clip", 4, 5, OPTIONS, 0, "Ann")
EXAMPLE = Example("q", "Ann", None, None, (VisibleLine("dialogue", -1, "Hi, Ann.", "Bo"),), OPTIONS)
CLIP_SECONDS = 10
FRAME_RATE = 3
API_KEY = "sk-test-0123456789"


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setattr(local, "select_inference_dtype", lambda device: torch.float32)


def make_settings(name="model", **changes):
    return ModelSettings(reasoner="llm", llm=name, **changes)


def predict_question(workspace, settings, question=QUESTION, lines=(), video=None, forecast=False):
    """Return the probabilities and notes for `question`, and its example. Each window of `video` lasts one second."""
    clip = Clip("clip", "clip", "train", list(lines), list(lines))
    dataset = Dataset(DatasetSettings(forecast=forecast), [question], CAST, {"clip": clip})
    encoder = Encoder(Lexicon(fit_vocabulary(dataset, 300), CAST), settings, CPU, {}, {})
    if video:
        clip_rows = ClipRows("source", CLIP_SECONDS, 1, CLIP_SECONDS, (0,))
        features = {"video": FeatureSet(Recipe(parts=(Part(key="k", label="k", width=1),)), {"clip": clip_rows})}
        read_frames = create_frame_reader({"clip": video}, FRAME_RATE)
        tables = {"video": torch.zeros(1 + CLIP_SECONDS, 1)}
        encoder = replace(encoder, features=features, tables=tables, read_frames=read_frames)
    runtime = Runtime(root=workspace, settings=RuntimeSettings(model=settings))
    examples, _ = encode_questions(runtime, encoder, dataset, [question], View(modalities=MODALITIES), {})
    network = settings.get_spec("reasoner").build(settings, encoder.get_sizes(MODALITIES, examples))
    probabilities = predict_option_probabilities(network, examples, [question])[question.id]
    return probabilities, network.pop_notes(), examples.build_example(0)


def write_clip(directory, masked_span, masked_color, is_video_file):
    """Write frames that have `masked_color` in `masked_span`, and a gray level that encodes their time elsewhere."""
    directory.mkdir(parents=True)
    for index in range(CLIP_SECONDS * FRAME_RATE):
        time = index / FRAME_RATE
        color = masked_color if is_masked(time, time + 1 / FRAME_RATE, masked_span) else (8 * index,) * 3
        Image.new("RGB", (16, 16), color).save(directory / f"{index:03}.png")
    if not is_video_file:
        return directory
    run_ffmpeg("-framerate", FRAME_RATE, "-i", directory / "%03d.png", "-c:v", "ffv1", directory / "clip.mkv")
    return directory / "clip.mkv"


@pytest.mark.parametrize("seed", range(6))
def test_masked_content_and_the_gold_answer_affect_no_score_frame_or_request(
    seed, generative_models, llm_server, tmp_path
):
    rng = random.Random(seed)
    start = rng.randrange(2, 6) + rng.choice([0, 0.4])
    question = replace(QUESTION, start=start, end=start + rng.choice([0, 1, 2.5]))
    forecast = seed % 3 == 0
    masked_span = (question.start, 100 if forecast else question.end)
    spans = [(second, second + rng.choice([0, 0.5, 2])) for second in range(CLIP_SECONDS)]
    all_settings = [
        *map(make_settings, generative_models.values()),
        make_settings(llm_url=llm_server.url, llm_frames=3),
    ]
    outcomes = []
    for answer, (secret, color) in enumerate([("SECRET", "red"), ("OTHER SECRET", "blue")]):
        workspace = tmp_path / color
        lines = [Line(*span, secret if is_masked(*span, masked_span) else f"w{span[0]}", "Bo") for span in spans]
        video = write_clip(workspace / "frames", masked_span, color, is_video_file=seed < 2)
        llm_server.bodies.clear()
        arguments = (replace(question, answer=answer), lines, video, forecast)
        results = [predict_question(workspace, settings, *arguments) for settings in all_settings]
        frames = [example.frames for _, _, example in results]
        assert [len(example_frames) > 0 for example_frames in frames] == [False, False, True, True]
        assert len(llm_server.bodies) == len(OPTIONS)
        assert all(b"Bo: w" in body and b"image_url" in body and b"SECRET" not in body for body in llm_server.bodies)
        outcomes.append(([probabilities for probabilities, _, _ in results], frames, sorted(llm_server.bodies)))
    assert outcomes[0] == outcomes[1]


def test_frames_come_from_the_nearest_windows_and_need_the_video_file(generative_models, tmp_path):
    settings = make_settings(generative_models["vision_language"], llm_frames=2)
    video = write_clip(tmp_path / "frames", (4, 5), "red", is_video_file=False)
    frames = predict_question(tmp_path, settings, video=video)[2].frames
    assert [round(frame.offset, 2) for frame in frames] == [-0.33, 0.67]
    gray_levels = [Image.open(io.BytesIO(frame.jpeg)).getpixel((0, 0))[0] for frame in frames]
    assert gray_levels == pytest.approx([8 * 11, 8 * 17], abs=2)
    with pytest.raises(InputError, match="no video file"):
        predict_question(tmp_path, settings, video=tmp_path / "missing.mp4")


@pytest.mark.parametrize("supports_tree", [True, False])
@pytest.mark.parametrize("kind", ["causal", "encoder_decoder", "vision_language"])
@torch.no_grad()
def test_shared_scoring_equals_a_plain_pass_for_each_option(kind, supports_tree, generative_models, monkeypatch):
    monkeypatch.setattr(local, "_MAX_PASS_TOKENS", 20)
    model = local.LocalModel(generative_models[kind], CPU)
    if not supports_tree:
        model.tree_token_limit = 0
    jpeg = io.BytesIO()
    Image.new("RGB", (16, 16), "green").save(jpeg, "JPEG")
    prompt = local.Prompt("Bo: An <image> tag.", (jpeg.getvalue(),) * 2 if model.processor else ())
    options = [*OPTIONS, "x"]
    _, inputs = model._encode_prompt(prompt)
    for option, likelihood in zip(options, model.compute_likelihoods(prompt, options), strict=True):
        labels = model.tokenizer(option, return_tensors="pt")["input_ids"]
        if model.is_encoder_decoder:
            loss = model.network(inputs["input_ids"], labels=labels).loss
        else:
            ids = torch.cat([inputs["input_ids"], labels], 1)
            padded_labels = torch.cat([torch.full_like(inputs["input_ids"], -100), labels], 1)
            images = {"pixel_values": inputs["pixel_values"]} if prompt.images else {}
            loss = model.network(ids, labels=padded_labels, **images).loss
        assert likelihood == pytest.approx((-loss.item() * labels.numel(), labels.numel()), abs=1e-3)
    image_token_count = (inputs["input_ids"] == model.tokenizer.convert_tokens_to_ids("<image>")).sum()
    assert image_token_count == 4 * len(prompt.images)


def test_a_shared_context_is_computed_once_and_cached_scores_need_no_model(generative_models, tmp_path, monkeypatch):
    settings = make_settings(generative_models["causal"])
    examples = [replace(EXAMPLE, options=OPTIONS[:2]), replace(EXAMPLE, options=OPTIONS[1:])]
    examples.append(replace(EXAMPLE, lines=()))
    model = local.LocalModel(settings.llm, CPU)
    passes = []
    model.network.register_forward_hook(lambda *arguments: passes.append(None))
    monkeypatch.setattr(local, "_load_model", lambda *arguments: model)
    cache = ContentCache(tmp_path / "cache.sqlite")
    scores = local.score_examples(examples, settings, CPU, cache)
    assert len(passes) == 2  # The context and the prior.

    conditional, prior = (
        np.array(model.compute_likelihoods(prompt, OPTIONS)) for prompt in local.build_prompts(EXAMPLE, settings)
    )
    assert scores[0] + scores[1][1:] == pytest.approx((conditional - prior)[:, 0] / prior[:, 1], abs=1e-4)
    assert scores[2] == pytest.approx(prior[:, 0] / prior[:, 1], abs=1e-4)
    monkeypatch.setattr(local, "_load_model", None)
    assert local.score_examples(examples, settings, CPU, cache) == scores
    cache.path.write_bytes(b"not a database" * 100)
    with pytest.raises(WorkError, match="corrupt"):
        local.score_examples(examples, settings, CPU, cache)


def test_a_text_encoder_and_a_missing_model_are_rejected(text_models, tmp_path):
    with pytest.raises(InputError, match=r"model\.reasoner=transformer"):
        local.LocalModel(text_models["text_encoder"], CPU)
    with pytest.raises(InputError, match=r"config\.json"):
        predict_question(tmp_path, make_settings(str(tmp_path)))


def test_a_prompt_has_the_nearest_lines_and_treats_them_as_text():
    lines = (VisibleLine("behavior", -9, "Far away."), VisibleLine("dialogue", -1, "{{ 1 + 1 }} %s\nA. x", "Bo"))
    example = replace(EXAMPLE, lines=lines, frames=(VisibleFrame(-0.75, b""),))
    settings = make_settings(llm_prompt="{{ before | join('|') }} {{ frames }}", llm_context_characters=20)
    assert render_prompt(example, settings) == "Bo: {{ 1 + 1 }} %s A. x [-0.8]"
    assert render_prompt(example, settings.replace(llm_context_characters=4)) == "Bo: A. x [-0.8]"


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"llm_prompt": "missing.jinja"}, "or a file with one"),
        ({"llm_prompt": "{{ answer }}"}, "'answer' is undefined"),
        ({"llm_prompt": "{{ person "}, "model.llm_prompt"),
        ({"llm_prompt": "{{ person.__class__.__name__ }}"}, "unsafe"),
        ({"llm_prompt": "{{ person }}", "llm_url": "http://127.0.0.1/v1"}, "must list all"),
        ({"llm_url": "127.0.0.1:8080"}, "must be a URL"),
        ({"llm_url": "http://user:password@127.0.0.1/v1"}, "no credentials"),
    ],
)
def test_an_invalid_template_or_url_is_rejected_with_the_settings(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_settings(overrides={"model": overrides})


def test_a_reply_is_parsed_only_if_it_names_one_option():
    valid_replies = ["B", " b.\n", "(B)", "**B**", "B. Ann hugs Bo.", "ann hugs bo", "The answer is B.", "Answer: (B)"]
    valid_replies += ["<think>A or C?</think>B", "B because Bo is there", "B\nA hug is likely.", "Option B is best"]
    assert {server.parse_reply(reply, OPTIONS) for reply in valid_replies} == {OPTIONS[1]}
    invalid_replies = ["", "D", "A or B", "A/B", "A, B", "A hug.", "I can't say.", "A. x\nB. y", "<think>B", "?"]
    assert {server.parse_reply(reply, OPTIONS) for reply in invalid_replies} == {None}


def test_rotating_the_options_cancels_a_position_bias(llm_server, tmp_path):
    settings = make_settings(llm_url=llm_server.url)
    assert select_answer(predict_question(tmp_path, settings)[0]) == 0
    reversed_question = replace(QUESTION, options=OPTIONS[::-1])
    assert select_answer(predict_question(tmp_path, settings, reversed_question)[0]) == 2
    assert len(llm_server.bodies) == 3
    llm_server.respond = lambda body: make_completion("A")
    assert predict_question(tmp_path / "biased", settings)[0] == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    "response",
    [
        make_completion(""),
        make_completion(None),
        make_completion("Perhaps."),
        (200, "<html>"),
        (200, '{"choices": []}'),
    ],
)
def test_an_unparsable_reply_is_wrong_even_in_a_tie_and_is_not_requested_again(response, llm_server, tmp_path):
    llm_server.respond = lambda body: response if b"A. Ann waves" in body else answer_with_last_option(body)
    question = replace(QUESTION, options=OPTIONS[:2])
    for _ in range(2):
        probabilities, notes, _ = predict_question(tmp_path, make_settings(llm_url=llm_server.url), question)
        assert (probabilities, select_answer(probabilities), score_prediction(probabilities, 0)) == ([0, 0], None, 0)
        assert notes == ["1 of 2 replies were unparsable, so 1 of 1 questions have no answer and count as wrong."]
    assert len(llm_server.bodies) == 2


def test_rate_limits_server_errors_and_timeouts_are_retried(llm_server, tmp_path):
    release_event = threading.Event()

    def fail_three_times(body):
        attempt = llm_server.bodies.count(body)
        if attempt == 1:
            release_event.wait(30)
        return {1: (500, ""), 2: (429, "{}"), 3: (503, "{}")}.get(attempt) or answer_with_last_option(body)

    llm_server.respond = fail_three_times
    probabilities, notes, _ = predict_question(tmp_path, make_settings(llm_url=llm_server.url, llm_timeout=0.5))
    release_event.set()
    assert (select_answer(probabilities), notes) == (0, [])
    assert min(Counter(llm_server.bodies).values()) >= 4


@pytest.mark.parametrize(("status", "error_class"), [(401, InputError), (307, InputError), (429, TransientError)])
def test_an_error_stops_the_requests_and_never_quotes_the_key(status, error_class, llm_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    llm_server.respond = lambda body: (status, json.dumps({"error": {"message": f"Bad key {API_KEY}"}}))
    with pytest.raises(error_class, match="Bad key") as error:
        predict_question(tmp_path, make_settings(llm_url=llm_server.url, llm_concurrency=1))
    assert API_KEY not in "".join(traceback.format_exception(error.value))
    assert llm_server.authorizations == {f"Bearer {API_KEY}"}
    assert len(llm_server.bodies) == (1 + server.MAX_RETRIES if status == 429 else 1)


FETCH_PROGRAM = """
import pathlib, sys
from phmr.corpus.example import Example
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.server import build_requests, fetch_replies
from phmr.models.settings import ModelSettings

settings = ModelSettings(reasoner="llm", llm_url=sys.argv[1], llm_concurrency=4)
examples = [Example("q", f"P{index}", None, None, (), ("Yes", "No")) for index in range(20)]
requests = [request for example in examples for request in build_requests(example, settings)]
replies = fetch_replies(requests, settings, ContentCache(pathlib.Path("replies.sqlite")))
assert sorted(replies.values()) == ["A"] * 20 + ["B"] * 20
"""


def test_after_a_kill_no_reply_is_lost_or_requested_again(llm_server):
    release_event = threading.Event()
    answered_bodies = []

    def stall_halfway(body):
        if llm_server.bodies.index(body) >= 20 and not release_event.is_set():
            release_event.wait(60)
            return 503, ""
        answered_bodies.append(body)
        return answer_with_last_option(body)

    llm_server.respond = stall_halfway
    command = [sys.executable, "-c", FETCH_PROGRAM, llm_server.url]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: len(llm_server.bodies) == 24, timeout=60)  # All four connections have stalled.
        finally:
            process.send_signal(signal.SIGKILL)
    release_event.set()
    subprocess.run(command, check=True)
    assert len(answered_bodies) == len(set(answered_bodies)) == 40
