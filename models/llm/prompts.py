"""Renders an `Example` as a prompt, with a Jinja template. Importing this module doesn't import torch."""

import functools
import string
from collections.abc import Sequence
from dataclasses import replace

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from phmr.core.errors import InputError, get_first_line
from phmr.core.text import detokenize_text
from phmr.corpus.example import Example, VisibleLine
from phmr.models.settings import ModelSettings

LETTERS = string.ascii_uppercase
# The lines before the masked span come last, so that an option continues them.
LOCAL_TEMPLATE = """\
{% if personality %}
{{ person }} is {{ personality }}.
{% endif %}
{% if after %}
Later in the scene:
{{ after | join("\\n") }}

{% endif %}
{% if before %}
The scene so far:
{{ before | join("\\n") }}

{% endif %}
What happens next{% if person %} with {{ person }}{% endif %}:"""
SERVER_TEMPLATE = """\
One moment of a scene is hidden. Lines in parentheses describe actions.
{% if frames %}
The images show the scene at these seconds from that moment: {{ frames | join(", ") }}.
{% endif %}
{% if personality %}
{{ person }} is {{ personality }}.
{% endif %}

{{ (before + ["[hidden moment]"] + after) | join("\\n") }}

Which option best fits the hidden moment{% if person %}, which is about {{ person }}{% endif %}?
{% for letter, option in options %}
{{ letter }}. {{ option }}
{% endfor %}
Answer with the letter alone."""


def get_template(settings: ModelSettings) -> str:
    """Return `settings.llm_prompt`, or else the default template for a server or for a local model."""
    return settings.llm_prompt or (SERVER_TEMPLATE if settings.llm_url else LOCAL_TEMPLATE)


def normalize_text(text: str) -> str:
    """Detokenize `text`, and put it on one line so that it can't imitate the prompt's structure."""
    return detokenize_text(" ".join(text.split()))


def render_prompt(example: Example, settings: ModelSettings, options: Sequence[str] | None = None) -> str:
    """Render the context of `example`. `options` are given only for a server, in the order to present them."""
    example = replace(example, lines=_select_nearest_lines(example, settings.llm_context_characters))
    variables: dict[str, object] = {
        "person": normalize_text(example.person or ""),
        "personality": example.personality or "",
        "before": [normalize_text(str(line)) for line in example.before],
        "after": [normalize_text(str(line)) for line in example.after],
        "frames": [round(frame.offset, 1) for frame in example.frames],
    }
    if options is not None:
        variables["options"] = list(zip(LETTERS, map(normalize_text, options)))
    try:
        return _compile_template(get_template(settings)).render(variables)
    except Exception as error:  # An expression in a template can raise any exception.
        raise InputError(f"{get_first_line(error)}. Variables: {', '.join(variables)}", "model.llm_prompt") from None


def validate_template(settings: ModelSettings) -> None:
    """Render a sample, so that an invalid `settings.llm_prompt` raises `InputError` before any work starts."""
    lines = (VisibleLine("dialogue", -1, "Hello.", "Bo"), VisibleLine("behavior", 1, "Bo waves."))
    example = Example("sample", "Ana", (1.0,), "introverted", lines, ("Ana nods.", "Ana frowns."))
    prompt = render_prompt(example, settings, example.options if settings.llm_url else None)
    if settings.llm_url and not all(option in prompt for option in example.options):
        raise InputError("a template for a server must list all `options`", "model.llm_prompt")


@functools.cache
def _compile_template(source: str) -> jinja2.Template:
    # The sandbox is needed because a template can come from another user's bundle.
    environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source)


def _select_nearest_lines(example: Example, max_characters: int) -> tuple[VisibleLine, ...]:
    """Select the whole lines nearest the masked span, up to `max_characters` of text. A long first line is cut."""
    past_count = len(example.before)
    selected: dict[int, VisibleLine] = {}
    budget = max_characters
    for index in example.sort_lines_by_distance():
        line = example.lines[index]
        if len(line.text) > budget:
            if not selected:
                selected[index] = replace(line, text=line.text[-budget:] if index < past_count else line.text[:budget])
            break
        selected[index] = line
        budget -= len(line.text)
    return tuple(selected[index] for index in sorted(selected))
