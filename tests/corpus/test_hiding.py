import random

import pytest

from phmr.corpus.hiding import NO_WINDOWS, SceneFinder, is_masked, scene_of
from phmr.corpus.records import Clip, Line, Question
from phmr.corpus.settings import DatasetSettings


@pytest.mark.parametrize(
    ("span", "masked_span", "expected"),
    [
        ((0, 2), (2, 4), False),
        ((4, 5), (2, 4), False),
        ((0, 2.01), (2, 4), True),
        ((0, 9), (2, 4), True),
        ((2, 2), (2, 4), True),
        ((0, 2), (2, 2), True),
        ((1, 1), (2, 2), False),
    ],
)
def test_span_is_masked_if_it_intersects_the_masked_span(span, masked_span, expected):
    assert is_masked(*span, masked_span) == expected


@pytest.mark.parametrize("side", ["both", "past", "future"])
def test_scene_finder_matches_scene_of_on_a_long_clip(side):
    rng = random.Random(0)

    def sample_span():
        start = rng.randrange(300)
        return start, start + rng.choice([0, 1, 3, 40])

    dialogue = [Line(*sample_span(), str(index)) for index in range(400)]
    behaviors = [Line(*sample_span(), str(index)) for index in range(400)]
    clip = Clip("clip", "group", None, dialogue, behaviors)
    settings = DatasetSettings(context=10, dialogue_margin=2)
    find_scene = SceneFinder(settings)
    for _ in range(100):
        question = Question("q", "clip", *sample_span(), ("a", "b"))
        assert find_scene(question, clip, side=side) == scene_of(question, clip, NO_WINDOWS, settings, side)
