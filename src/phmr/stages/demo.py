"""A small synthetic show in which the gold answer depends on both personality and context.

Each clip is set in one of four locations, which can be inferred from its dialogue, its behaviors or its background
color. An extravert joins the others, and an introvert slips away. A question offers both actions in two locations, so
context alone or personality alone gives 50% accuracy. Every episode has a new cast, so a test character's name carries
no information. Each speaker uses phrases that depend on their type, as a signal for the personality predictor.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ffmpeg

from phmr.core.filesystem import create_directory_atomically
from phmr.core.processes import run_child_process
from phmr.core.progress import print_status
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.traits import MBTI
from phmr.features.video.probe import require_ffmpeg, to_ffmpeg_url


class _Location(NamedTuple):
    """The cues of a location in each modality: video, dialogue and behaviors."""

    color: str
    topics: list[str]
    activity: str


_CLIP_SECONDS = 9
# Starting ffmpeg takes longer than rendering a clip.
_CLIPS_PER_PROCESS = 15
_LOCATIONS = {
    "kitchen": _Location("0xE0A030", ["the soup is boiling", "pass me that pan", "the oven is hot"], "stirs a pot"),
    "garden": _Location(
        "0x30A040", ["the roses need water", "mind the wet grass", "the hedge has grown"], "pulls up weeds"
    ),
    "library": _Location(
        "0x803020", ["that book is overdue", "the shelf is dusty", "find the last chapter"], "turns a page"
    ),
    "harbour": _Location("0x2050C0", ["the tide is turning", "tie up that boat", "the gulls are loud"], "coils a rope"),
}
_ACTIONS = {"E": "joins others", "I": "slips behind"}
_TRAIT_PHRASES = {
    "E": "hey everyone",
    "I": "never mind",
    "S": "in fact",
    "N": "just imagine",
    "T": "by logic",
    "F": "bless you",
    "J": "as planned",
    "P": "or whatever",
}
_SYLLABLES = ("ba", "do", "fi", "gu", "ka", "lo", "mi", "nu", "pe", "ro", "su", "ti", "va", "zo")


def ensure_show(output_directory: Path, planted: bool) -> None:
    """Create the show, or reuse the one of an earlier demo. Any other content of `output_directory` is an error."""
    settings_path = output_directory / "dataset.toml"
    settings_text = settings_path.read_text(encoding="utf-8", errors="replace") if settings_path.is_file() else ""
    if _format_dataset_note(planted) not in settings_text:
        print_status("Making a synthetic show.")
        make_show(output_directory, planted=planted)


def _format_dataset_note(planted: bool) -> str:
    """Format the dataset's note. `ensure_show` recognizes an existing show by this exact text."""
    effect = "an effect" if planted else "no effect"
    return f"This show is synthetic, with {effect} of personality planted: its figures say nothing about real people."


def make_show(
    output_directory: Path, *, episodes: int = 60, planted: bool = True, video: bool = True, seed: int = 0
) -> None:
    """Write a synthetic show to `output_directory`.

    If `planted` is false, each action is sampled independently of the character's type.
    """
    if video:
        require_ffmpeg()
    syllable_count = 4 if episodes > 600 else 3
    names = ["".join(syllables).capitalize() for syllables in itertools.product(_SYLLABLES, repeat=syllable_count)]
    random.Random(seed).shuffle(names)

    dataset = Dataset(DatasetSettings(note=_format_dataset_note(planted)), [], [], {})
    clip_locations: dict[str, str] = {}
    for episode in range(episodes):
        rng = random.Random(f"{seed}-{episode}")
        cast = [Character(name, mbti) for name, mbti in zip(names[4 * episode :], _sample_types(rng))]
        clip = Clip(f"ep{episode:02}", f"ep{episode:02}")
        location = list(_LOCATIONS)[episode % len(_LOCATIONS)]
        _add_lines(clip, cast, _LOCATIONS[location], rng)
        clip_locations[clip.name] = location
        dataset.clips[clip.name] = clip
        dataset.characters += cast
        dataset.questions += _generate_questions(clip, cast, location, planted, rng)

    with create_directory_atomically(output_directory) as temporary_directory:
        write_tables(dataset, temporary_directory)
        if video:
            _write_videos(temporary_directory / "videos", clip_locations, seed)


def _sample_types(rng: random.Random) -> list[str]:
    """Sample the MBTI types of a cast of two extraverts and two introverts."""
    types = []
    for attitude in rng.sample("EEII", 4):
        types.append(attitude + "".join(rng.choice(axis) for axis in MBTI.axes[1:]))
    return types


def _add_lines(clip: Clip, cast: list[Character], location: _Location, rng: random.Random) -> None:
    """Add three utterances for each character of `cast`, and three behaviors, to `clip`."""
    speakers = []
    for _ in range(3):
        speakers += rng.sample(cast, len(cast))
    for turn, speaker in enumerate(speakers):
        opening, closing = (_TRAIT_PHRASES[letter] for letter in rng.sample(speaker.mbti or "", 2))
        text = f"{opening.capitalize()}, {rng.choice(location.topics)}, {closing}."
        clip.dialogue.append(Line(0.75 * turn, 0.75 * turn + 0.625, text, speaker.name))
    for start in (0.0, 4.0, 8.0):
        clip.behaviors.append(Line(start, start + 1, f"{rng.choice(cast).name} {location.activity}."))


def _generate_questions(
    clip: Clip, cast: list[Character], location: str, planted: bool, rng: random.Random
) -> Iterator[Question]:
    """Yield a question for each pair of a character and a distractor location."""
    distractor_locations = [name for name in _LOCATIONS if name != location]
    for index, (person, distractor_location) in enumerate(itertools.product(cast, distractor_locations)):
        gold_action = _ACTIONS[(person.mbti or "")[0] if planted else rng.choice("EI")]
        choices = rng.sample(list(itertools.product(_ACTIONS.values(), (location, distractor_location))), 4)
        options = tuple(f"{person.name} {action} in the {option_location}." for action, option_location in choices)
        answer = choices.index((gold_action, location))
        start = rng.randrange(1, 4 * _CLIP_SECONDS - 6) / 4
        yield Question(f"{clip.name}-{index}", clip.name, start, start + 1, options, answer, person.name)


def _write_videos(directory: Path, clip_locations: dict[str, str], seed: int) -> None:
    """Create `directory`, and render a video into it for each clip of `clip_locations`."""
    directory.mkdir()
    outputs = [
        _build_ffmpeg_output(directory / f"{clip}.mp4", _LOCATIONS[location].color, motion_seed)
        for motion_seed, (clip, location) in enumerate(clip_locations.items(), start=1000 * seed)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_run_ffmpeg, itertools.batched(outputs, _CLIPS_PER_PROCESS, strict=False)))


def _build_ffmpeg_output(path: Path, color: str, motion_seed: int) -> Any:
    """Build the ffmpeg output for a video of a white rectangle that moves over a background of `color`."""
    background = f"color={color}:size=160x120:rate=8:duration={_CLIP_SECONDS}"
    # Random frequencies and phases give each clip its own path. The audit would take similar ones for duplicates.
    generator = random.Random(motion_seed)
    waves = [f"sin(t*{generator.uniform(0.5, 3):.3f}+{generator.uniform(0, 7):.3f})" for _ in range(4)]
    trajectory = f"x=72+36*({waves[0]}+{waves[1]}):y=40+20*({waves[2]}+{waves[3]})"
    graph = f"{background}[room];color=white:size=16x40:rate=8[figure];[room][figure]overlay=shortest=1:{trajectory}"
    source: Any = ffmpeg.input(graph, f="lavfi")
    return source.video.output(to_ffmpeg_url(path), vcodec="mpeg4", q=4)


def _run_ffmpeg(outputs: Iterable[Any]) -> None:
    """Render all of `outputs` in one ffmpeg process."""
    merged_outputs: Any = ffmpeg.merge_outputs(*outputs)
    run_child_process(merged_outputs.compile(["ffmpeg", "-nostdin"]), capture_output=True, check=True)
