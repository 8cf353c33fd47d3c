import itertools
import random

from phmr.corpus.formats.alignments import compute_aligned_fraction
from phmr.corpus.records import Line
from phmr.importers.scripts.elements import Direction, Script, Speech
from phmr.importers.scripts.timing import align_script

WORDS = ["".join(letters) for letters in itertools.product("bdgkmtps", "aiou", "lnr", "eoa")]
ZIPF_WEIGHTS = [1 / rank for rank in range(1, len(WORDS) + 1)]


def generate_speeches(seed, count=200):
    rng = random.Random(seed)
    return [
        Speech(rng.choice("ABCD"), " ".join(rng.choices(WORDS, ZIPF_WEIGHTS, k=rng.randint(2, 14))) + ".")
        for _ in range(count)
    ]


def build_subtitles(speeches):
    """Build a 2 s subtitle without a speaker for each of `speeches`, one every 4 s."""
    return [Line(4 * index, 4 * index + 2, speech.text) for index, speech in enumerate(speeches)]


def predict_speakers(script_speeches, aired_speeches):
    aligned = align_script(Script("", script_speeches), {}, build_subtitles(aired_speeches))
    return [line.speaker for line in aligned.dialogue]


def test_speakers_are_assigned_despite_dropped_words_and_lines():
    rng = random.Random(1)
    script = generate_speeches(0)
    aired = []
    for speech in script:
        if rng.random() > 0.05:
            words = [word for word in speech.text.split() if rng.random() > 0.15]
            aired.append(Speech(speech.speaker, " ".join(words) or speech.text))
    speakers = predict_speakers(script, aired)
    correct_count = sum(speaker == speech.speaker for speaker, speech in zip(speakers, aired, strict=True))
    assert correct_count >= 0.99 * len(aired)


def test_recap_gets_no_speakers_and_reordered_scene_is_aligned():
    script = generate_speeches(0)
    recap = generate_speeches(1, 15)
    aired = [*script[:40], *script[150:170], *script[40:100], *script[130:150], *script[170:]]
    assert predict_speakers(script, [*recap, *aired]) == [None] * len(recap) + [speech.speaker for speech in aired]


def test_script_of_another_episode_has_low_aligned_fraction():
    aligned = align_script(Script("", generate_speeches(0)), {}, build_subtitles(generate_speeches(1)))
    assert compute_aligned_fraction(aligned.pairs) < 0.2


def test_subtitle_with_two_speakers_is_split_and_preserves_times():
    script = [Speech("A", "Where did you put the tickets?"), Speech("B", "In the drawer, as always.")]
    aligned = align_script(Script("", script), {}, [Line(0, 2, "Where'd you put the tickets? In the drawer.")])
    assert aligned.dialogue == [Line(0, 2, "Where'd you put the tickets?", "A"), Line(0, 2, "In the drawer.", "B")]


def test_behavior_spans_gap_between_lines_unless_its_scene_was_cut():
    speeches = generate_speeches(0, 60)
    action = Direction("")
    aside = Direction("", speeches[20].speaker)
    elements = [*speeches[:10], action, *speeches[10:20], aside, *speeches[20:40], action, *speeches[40:]]
    subtitles = build_subtitles([*speeches[:9], *speeches[10:32], *speeches[48:]])
    aligned = align_script(Script("", elements), {10: ["between"], 21: ["aside"], 42: ["cut"]}, subtitles)
    assert aligned.behaviors == [Line(34, 36, "between"), Line(74, 78, "aside")]
    assert aligned.untimed_count == 1
