from itertools import chain

import pytest

from phmr.corpus.names import NameMatcher
from phmr.importers.questions.genders import infer_genders, swap_pronoun_gender
from phmr.importers.scripts.behaviors import collect_gender_evidence, extract_behaviors, extract_sentences
from phmr.importers.scripts.speakers import list_named_speakers, normalize_speaker_names
from phmr.importers.scripts.transcript import read_transcript

# Establishes the speakers and their genders, with three behaviors.
PREAMBLE = """
MARA: Hello.
OTTO: Hello.
IVO: Hello.
Waiter: The waiter is here.
(Mara shakes her head. Otto rubs his eyes. Ivo pours himself a drink.)
[Scene: Later]
"""


def extract_behavior_texts(text):
    script = normalize_speaker_names(read_transcript(PREAMBLE + text), [])
    names = NameMatcher(list_named_speakers(script, []))
    sentences = extract_sentences(script, names)
    behaviors = extract_behaviors(sentences, names, infer_genders(collect_gender_evidence(sentences)))
    return list(chain.from_iterable(behaviors.values()))[3:]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mara: (slams the door) Out.", ["Mara slams the door."]),
        ("Mara: (Entering) Hi.", ["Mara is entering."]),
        ("Mara: (OTTO leaves) Bye.", ["Otto leaves."]),
        ("Mara: (to Otto) Go. (nervous) Now. (softly) Please. (continuing) Go.", []),
        ("(Suddenly, OTTO, still wet, hugs MARA.)", ["Otto, still wet, hugs Mara."]),
        ("(Mara's flat. The rain falls. A waiter passes.)", []),
        ("(Mara’s flat. Otto’s waiting.)", ["Otto’s waiting."]),
        ("(Otto stands. He yawns. He leaves.)", ["Otto stands.", "Otto yawns.", "Otto leaves."]),
        ("(Otto greets Mara. He bows.)", ["Otto greets Mara.", "Otto bows."]),
        ("(Otto greets Ivo. He bows.)", ["Otto greets Ivo."]),
        ("(Otto greets a man. He bows.)", ["Otto greets a man."]),
        ("(Otto stands. Mara walks into the --)", ["Otto stands."]),
        ("(Otto stands. She leaves.)", ["Otto stands."]),
        ("Otto: Hi.\nMara: Bye. (She waves.)", ["Mara waves."]),
        ("Ivo: Hi.\nOtto: Bye. (He waves.)", []),
    ],
)
def test_direction_yields_behavior_only_if_subject_is_unambiguous(text, expected):
    assert extract_behavior_texts(text) == expected


def test_pronoun_swap_preserves_grammatical_case():
    feminine = "She hands her the key, kisses her softly and combs her hair by herself."
    masculine = "He hands him the key, kisses him softly and combs his hair by himself."
    assert swap_pronoun_gender(feminine) == masculine
    assert swap_pronoun_gender(masculine) == feminine
