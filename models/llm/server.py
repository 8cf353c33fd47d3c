"""Asks multiple-choice questions of an OpenAI-compatible server, in several option orders."""

import base64
import json
import os
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from phmr.core.errors import InputError, TransientError, get_first_line
from phmr.core.hashing import hash_values
from phmr.corpus.example import Example
from phmr.models.llm.cache import ContentCache
from phmr.models.llm.prompts import LETTERS, normalize_text, render_prompt
from phmr.models.settings import ModelSettings

CACHE_FILE = "replies.sqlite"
# With the client's exponential backoff, a request is retried for about 40 seconds, or as long as Retry-After asks.
MAX_RETRIES = 8
_KEY_VARIABLE = "OPENAI_API_KEY"
# A shorter key is a placeholder such as "x", and redacting it would corrupt replies.
_MIN_SECRET_LENGTH = 8
_RETRYABLE_STATUSES = (408, 409, 429)
# Estimates for a dry run, since a server's tokenizer is unknown.
_BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 255

_REASONING = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
# Unlike the article "A" and the pronoun "I", a label is not followed by a word, unless that word explains it.
_LABEL = r"([A-Z])(?=[^\w\s'’/,-]| *(?:\n|\Z)|,? (?:because|since|is)\b| - )"
_STATED_ANSWER = re.compile(rf"(?i:\b(?:answer|choice|option)(?: is| would be)?\W+(?:option\W+)?){_LABEL}")
_LEADING_LABEL = re.compile(rf"^[^\w\n]*{_LABEL}", re.MULTILINE)


@dataclass(frozen=True)
class ChatRequest:
    """A chat completion's JSON `body` and cache `key`. `options` are the texts in the order that it presents them."""

    body: dict[str, Any]
    key: str
    options: tuple[str, ...]
    estimated_tokens: int


def build_requests(example: Example, settings: ModelSettings) -> list[ChatRequest]:
    """Build a request for each of `settings.llm_orders` cyclic rotations of the options, or for all if that is 0.

    The first order is pseudorandom and depends only on the texts, so the dataset's order has no effect.
    """
    distinct_options = sorted(set(example.options))
    options = tuple(sorted(distinct_options, key=lambda option: hash_values(option, distinct_options)))
    order_count = min(settings.llm_orders or len(options), len(options))
    image_urls = [f"data:image/jpeg;base64,{base64.b64encode(frame.jpeg).decode()}" for frame in example.frames]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in image_urls]
    requests = []
    for index in range(order_count):
        shift = index * len(options) // order_count
        rotated = options[shift:] + options[:shift]
        text = render_prompt(example, settings, rotated)
        content = [*images, {"type": "text", "text": text}] if images else text
        body: dict[str, Any] = {"model": settings.llm, "messages": [{"role": "user", "content": content}]}
        if settings.llm_reply_tokens:
            body |= {"temperature": 0, "max_tokens": settings.llm_reply_tokens}
        estimated_tokens = len(text.encode()) // _BYTES_PER_TOKEN + TOKENS_PER_IMAGE * len(images)
        # Some servers ignore the model's name, so the URL is part of the model's identity.
        requests.append(ChatRequest(body, hash_values(settings.llm_url, body), rotated, estimated_tokens))
    return requests


def parse_reply(reply: str, options: Sequence[str]) -> str | None:
    """Return the one of `options` that `reply` names by letter or repeats. Return None if it names none or several."""
    reply = _REASONING.sub("", reply).strip()
    if len(reply.strip("().*")) == 1:
        letters = {reply.strip("().*").upper()}
    else:
        for option in options:
            if normalize_text(option).casefold().rstrip(".") == normalize_text(reply).casefold().rstrip("."):
                return option
        letters = set(_STATED_ANSWER.findall(reply) or _LEADING_LABEL.findall(reply))
    return dict(zip(LETTERS, options)).get(letters.pop()) if len(letters) == 1 else None


def fetch_replies(requests: Sequence[ChatRequest], settings: ModelSettings, cache: ContentCache) -> dict[str, str]:
    """Return each request's reply by key. Only those that `cache` lacks are sent, and each is stored on arrival."""
    bodies = {request.key: request.body for request in requests}
    with cache.lock():
        replies = cache.load(bodies)
        pending_bodies = {key: body for key, body in bodies.items() if key not in replies}
        if pending_bodies:
            replies |= _send_concurrently(pending_bodies, settings, cache)
    return replies


def _send_concurrently(bodies: Mapping[str, Any], settings: ModelSettings, cache: ContentCache) -> dict[str, str]:
    """Send `bodies`. After an error or Ctrl-C no more are sent, and the replies to those in flight are still stored."""
    import openai  # It takes most of a second to import.

    assert settings.llm_url, "the client would fall back to its default host"
    api_key = os.environ.get(_KEY_VARIABLE, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise InputError(f"{_KEY_VARIABLE} must contain only printable ASCII characters")
    client = openai.OpenAI(
        base_url=settings.llm_url,
        api_key=api_key or "none",
        timeout=settings.llm_timeout,
        max_retries=MAX_RETRIES,
        # A redirect would send the data to a URL that the user didn't give.
        http_client=openai.DefaultHttpxClient(follow_redirects=False),
    )
    stop_event = threading.Event()
    replies = {}

    def redact_key(text: str) -> str:
        return text.replace(api_key, f"${_KEY_VARIABLE}") if len(api_key) >= _MIN_SECRET_LENGTH else text

    def request_reply(body: Mapping[str, Any]) -> str:
        try:
            return redact_key(_extract_content(client.chat.completions.with_raw_response.create(**body).content))
        except openai.APIError as error:
            if error.code == "content_filter":
                return ""
            status = getattr(error, "status_code", None)
            cause = get_first_line(Exception(redact_key(error.message)))
        # Raised outside the `except` block, so that no traceback has the original error, which may quote the key.
        if status is None or status in _RETRYABLE_STATUSES or status >= 500:
            message = f"{settings.llm_url} failed {MAX_RETRIES + 1} times ({cause})"
            raise TransientError(f"{message}. The replies so far are cached, so run this again to resume")
        message = f"the server refused a request with status {status} ({cause})"
        raise InputError(
            f"{message}; check model.llm, the model.llm_* settings and {_KEY_VARIABLE}", str(settings.llm_url)
        )

    def send_and_store(key: str) -> None:
        if stop_event.is_set():
            return
        try:
            replies[key] = request_reply(bodies[key])
            cache.save({key: replies[key]})
        except Exception:
            stop_event.set()
            raise

    with client, ThreadPoolExecutor(settings.llm_concurrency) as pool:
        try:
            for future in as_completed([pool.submit(send_and_store, key) for key in bodies]):
                future.result()
        finally:
            stop_event.set()
    return replies


def _extract_content(response_body: bytes) -> str:
    """Return the first choice's text, or "" if `response_body` is not a chat completion that has any."""
    try:
        content = json.loads(response_body)["choices"][0]["message"]["content"]
        if isinstance(content, list):
            return "".join(part["text"] for part in content if "text" in part)
    except ValueError, LookupError, TypeError:
        return ""
    return content if isinstance(content, str) else ""
