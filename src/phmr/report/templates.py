"""Rendering of this package's Jinja templates. Every value is HTML-escaped, so user text cannot inject markup."""

import re
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import jinja2

from phmr.core.control_characters import drop_control_characters
from phmr.corpus.records import Dataset


def find_backticked_user_texts(dataset: Dataset) -> set[str]:
    """Find the texts of `dataset` that contain a backtick and that a message may quote: its note, names and ids."""
    texts = {dataset.settings.note}
    for character in dataset.characters:
        texts.update((character.name, character.show, *character.aliases))
    for question in dataset.questions:
        texts.update((question.id, question.person, *question.options))
    for clip in dataset.clips.values():
        texts.update((clip.name, clip.group, clip.show))
        texts.update(line.speaker for line in clip.dialogue)
    return {text for text in texts if text and "`" in text}


def render_code_spans(message: str, user_texts: Iterable[str] = ()) -> str:
    """Escape `message` and wrap its backticked spans in `<code>`, except within any of `user_texts`."""
    quoted_texts = sorted((text for text in user_texts if text in message), key=len, reverse=True)
    pattern = "|".join([*map(re.escape, quoted_texts), r"(?<![\w/])`(?P<code>[^`]+)`(?!\w)"])
    parts = []
    position = 0
    for match in re.finditer(pattern, message):
        if match["code"]:
            parts.append(escape(message[position : match.start()]))
            parts.append(f"<code>{escape(match['code'])}</code>")
            position = match.end()
    return "".join([*parts, escape(message[position:])])


def render_template(template_name: str, **values: Any) -> str:
    """Render the template `template_name` with `values`, and drop control characters from the HTML."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return drop_control_characters(environment.get_template(template_name).render(**values))
