"""The visible context under each margin and control. Every clip has a line, a behavior and a window per second."""

import numpy as np
import pytest

from phmr.corpus.hiding import scene_of
from phmr.corpus.modalities import MODALITIES
from phmr.corpus.records import Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.recipe import Part, Recipe
from phmr.training.scenes import build_question_scenes
from phmr.training.settings import View

PAST = [0, 1, 2, 3]
FUTURE = [6, 7, 8, 9]


def build_scenes(groups_by_clip, dataset_settings=None, **view_settings):
    """Return (question, scene) pairs. Each clip has two questions, which mask seconds 4 to 6 and 1 to 2."""
    lines = [Line(second, second + 1, "text") for second in range(10)]
    clips = {name: Clip(name, group, "test", lines, lines) for name, group in groups_by_clip.items()}
    questions = []
    for name in clips:
        questions += [Question(f"{name}{start}", name, start, end, ("x", "y")) for start, end in ((4, 6), (1, 2))]
    dataset = Dataset(DatasetSettings(**dataset_settings or {}), questions, [], clips)
    recipe = Recipe(parts=(Part(key="k", label="k", width=1),))
    features = FeatureSet(recipe, {name: ClipRows("s", 10, 1, 10, (0,)) for name in clips})
    view = View(modalities=MODALITIES, **view_settings)
    return list(zip(questions, build_question_scenes(dataset, questions, {"video": features}, view)))


def get_visible_seconds(scene):
    return [[line.start for line in scene.dialogue], list(scene.windows), [line.start for line in scene.behaviors]]


@pytest.mark.parametrize(
    ("view_settings", "expected"),
    [
        ({}, PAST + FUTURE),
        ({"context": "past"}, PAST),
        ({"context": "future"}, FUTURE),
        ({"context": "none"}, []),
        ({"margin": 2}, [0, 1, 8, 9]),
        ({"margin": 0.5, "context": "past"}, [0, 1, 2]),
    ],
)
def test_a_control_masks_the_same_seconds_of_every_modality(view_settings, expected):
    _, scene = build_scenes({"a": "a"}, **view_settings)[0]
    assert get_visible_seconds(scene) == [expected] * 3


@pytest.mark.parametrize(("index", "setting"), list(enumerate(["dialogue_margin", "video_margin", "behavior_margin"])))
def test_a_dataset_margin_applies_to_its_modality_and_a_control_never_narrows_it(index, setting):
    expected = [[0, 1, 2, 7, 8, 9]] * 3
    expected[index] = [0, 9]
    _, scene = build_scenes({"a": "a"}, {setting: 3}, margin=1)[0]
    assert get_visible_seconds(scene) == expected


def test_the_other_clip_control_prefers_a_clip_from_another_group():
    groups_by_clip = {f"clip{index}": "large" for index in range(300)} | {"singleton": "small"}
    for question, scene in build_scenes(groups_by_clip, context="other"):
        assert groups_by_clip[scene.clip] != groups_by_clip[question.clip]
    for question, scene in build_scenes({"a": "group", "b": "group"}, context="other"):
        assert scene.clip != question.clip
        assert np.size(get_visible_seconds(scene)) >= 24


def test_the_other_clip_control_is_empty_in_a_split_of_one_clip():
    pairs = build_scenes({"a": "a"}, context="other")
    assert [get_visible_seconds(scene) for _, scene in pairs] == [[[], [], []]] * 2


@pytest.mark.parametrize("context", ["own", "past", "other"])
def test_a_forecast_dataset_always_masks_the_future(context):
    for _, scene in build_scenes({"a": "a", "b": "b"}, {"forecast": True}, context=context):
        assert get_visible_seconds(scene) == [list(range(scene.start))] * 3


@pytest.mark.parametrize("setting", ["dialogue_margin", "video_margin"])
def test_a_custom_modality_gets_the_wider_margin(setting):
    times = np.array([[second, second + 1] for second in range(10)])
    scene = scene_of(Question("q", "a", 4, 6, ()), Clip("a", "a"), {"pose": times}, DatasetSettings(**{setting: 3}))
    assert scene.rows == {"pose": [0, 9]}
