import pytest

from phmr.core.errors import InputError
from phmr.corpus.formats.cues import read_cues
from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.formats.subtitles import extract_utterances
from phmr.corpus.names import NameMatcher
from phmr.corpus.records import Character

SRT = "1\n00:00:01,500 --> 00:00:03,000\nANN: <i>Hello</i> &amp; welcome\n\n2\n00:00:04,000 --> 00:00:05,000\nBye\n"
VTT = "WEBVTT\n\nNOTE no cue\n\nfirst\n00:01.500 --> 00:03.000 align:start\n<v ANN>Hello <c.red>&amp;</c> welcome\n\n"
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,unsaid
Dialogue: 0,0:00:01.50,0:00:03.00,Default,ANN,0,0,0,,{\\i1}Hello{\\i0}\\N& welcome
Dialogue: 0,0:00:04.00,0:00:05.00,Default,,0,0,0,,Bye
"""


def parse_subtitles(directory, file_name, content, cast=()):
    """Write `content` to `file_name`, and return its utterances as (start, end, speaker, text) tuples."""
    path = directory / file_name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    utterances = extract_utterances({"clip": read_cues(path)}, NameMatcher(map(Character, cast)))["clip"]
    return [(line.start, line.end, line.speaker, line.text) for line in utterances]


def make_srt(*texts):
    """Return an SRT file with a two-second cue for each of `texts`."""
    cues = []
    for index, text in enumerate(texts):
        cues.append(f"{index + 1}\n{format_timestamp(2 * index)} --> {format_timestamp(2 * index + 2)}\n{text}\n\n")
    return "".join(cues)


def format_timestamp(seconds):
    return f"{seconds // 3600:02.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:06.3f}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", SRT),
        ("a.srt", SRT.replace("\n", "\r").replace(",", ".")),
        ("a.SRT", SRT.encode("utf-16")),
        ("a.srt", SRT.replace(",000", "")),
        ("a.vtt", VTT + "00:04.000 --> 00:05.000\nBye\n"),
        ("a.ass", ASS),
        ("a.srt", SRT.replace("\n", "\r\r\n")),
        ("a.srt", "".join(f"\u202b{line}\n" for line in SRT.splitlines())),
        ("a.vtt", VTT + "00:04.000 --> 00:05.000\n\nBye\n\nNOTE the end\n"),
        ("a.ass", ASS + ASS.splitlines()[-1].replace("0,", "1,", 1).replace("Bye", r"{\blur2}Bye")),
    ],
    ids=range(10),
)
def test_all_formats_give_the_same_utterances(tmp_path, name, content):
    assert parse_subtitles(tmp_path, name, content) == [(1.5, 3, "ANN", "Hello & welcome"), (4, 5, None, "Bye")]


@pytest.mark.parametrize(
    ("text", "expected_turns"),
    [
        ("- ANN: Hi.\n- BO: Yes?", [("ANN", "Hi."), ("BO", "Yes?")]),
        ("- Hi.\n- Yes?", [(None, "Hi."), (None, "Yes?")]),
        ("(Ann:)Hi there", [("Ann", "Hi there")]),
        ("Here is the plan: run", [(None, "Here is the plan: run")]),
        ("At 10:30 sharp", [(None, "At 10:30 sharp")]),
        ("[Ann]: Tea?\n[SPEAKER_01]: Yes.", [("Ann", "Tea?"), ("SPEAKER_01", "Yes.")]),
        ("[bell rings] ANN: Come in.", [(None, "[bell rings]"), ("ANN", "Come in.")]),
        ("\u200e-ANN: Tea?\n\u200f-BO: Yes.", [("ANN", "Tea?"), ("BO", "Yes.")]),
        ("- ANN: Tea? - BO: Yes.", [("ANN", "Tea?"), ("BO", "Yes.")]),
        ("ANN: Tea? BO: Yes.", [("ANN", "Tea?"), ("BO", "Yes.")]),
        ("- Tea? - Yes - with milk.", [(None, "Tea?"), (None, "Yes - with milk.")]),
        (">> Tea >> Yes", [(None, "Tea"), (None, "Yes")]),
        ("ANN (on the radio): Rain.", [("ANN", "(on the radio) Rain.")]),
        ("ANN: My list.\nMilk: two pints.", [("ANN", "My list. Milk: two pints.")]),
    ],
)
def test_cue_is_split_into_speaker_turns(tmp_path, text, expected_turns):
    assert [
        line[2:] for line in parse_subtitles(tmp_path, "a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n")
    ] == expected_turns


@pytest.mark.parametrize(
    "text",
    [
        "Reminder: lock up.",
        "Mad Max: Fury Road is on.",
        "THIS IS MY OFFER: NOTHING.",
        "WARNING: Wet floor.",
        "Last Item:",
        "[Coughs] Pardon.",
        "(quietly): Go.",
        "原因很简单：没钱",
        "이유는 이거야: 돈",
        "I have one word for you, Cy: plastics.",
    ],
)
def test_label_without_evidence_stays_in_the_text(tmp_path, text):
    utterances = parse_subtitles(tmp_path, "a.srt", make_srt("ANN: Hello.", text.replace(", Cy", ",\nCy")), cast=["Cy"])
    assert [line[2:] for line in utterances] == [("ANN", "Hello."), (None, text)]


@pytest.mark.parametrize(
    ("name", "label"), [("Cy", "Cy: "), ("Cy", "[Cy] "), ("小红", "小红："), ("ゆき", "（ゆき）"), ("राम", "राम: ")]
)
def test_label_is_a_speaker_if_it_is_in_the_cast_or_recurs(tmp_path, name, label):
    single_cue = make_srt(f"{label}Hello")
    assert parse_subtitles(tmp_path, "a.srt", single_cue) == [(0, 2, None, f"{label}Hello")]
    assert parse_subtitles(tmp_path, "a.srt", single_cue, cast=[name]) == [(0, 2, name, "Hello")]
    assert {line[2] for line in parse_subtitles(tmp_path, "a.srt", make_srt(f"{label}Hello", f"{label}Bye"))} == {name}


def test_label_that_recurs_across_clips_is_a_speaker(tmp_path):
    (tmp_path / "subtitles").mkdir()
    for clip, text in {"a": "Waiter: Tea?", "b": "Waiter: The bill."}.items():
        (tmp_path / f"subtitles/{clip}.srt").write_text(make_srt(text, "[Thunder] Oh.", "[Thunder]", f"Note: {clip}"))
    clips = parse_dataset(tmp_path).dataset.clips.values()
    assert [[line.speaker for line in clip.dialogue] for clip in clips] == [["Waiter", None, None, None]] * 2


def test_incidental_colons_in_a_file_without_labels_give_no_speakers(tmp_path):
    texts_with_colons = ["CSI: Miami is on.", "Star Trek: Voyager.", "Star Trek: Discovery."]
    utterances = parse_subtitles(
        tmp_path, "a.srt", make_srt(*texts_with_colons, *(f"Line {index}." for index in range(700)))
    )
    assert [line[2:] for line in utterances[:3]] == [(None, text) for text in texts_with_colons]


def test_concatenated_vtt_segments_are_offset_by_their_timestamp_maps(tmp_path):
    segment_template = "WEBVTT\nX-TIMESTAMP-MAP=LOCAL:00:00.000,MPEGTS:{}\n\n00:02.000 --> 00:03.000\n{}\n\n"
    concatenated = segment_template.format(2**33 - 90_000, "Before.") + segment_template.format(450_000, "After.")
    assert parse_subtitles(tmp_path, "a.vtt", concatenated) == [(2, 3, None, "Before."), (8, 9, None, "After.")]
    with pytest.raises(InputError, match=r"a\.vtt:7: .*restarts its timestamps"):
        parse_subtitles(tmp_path, "a.vtt", segment_template.format(0, "Before.") + segment_template.format(0, "After."))


def test_time_beyond_the_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a\.srt:6: .*24 hours"):
        parse_subtitles(tmp_path, "a.srt", SRT.replace("00:00:04", "200:00:04").replace("00:00:05", "200:00:05"))


def test_karaoke_syllables_give_one_utterance(tmp_path):
    karaoke_events = ["Comment: 0,0:00:06.00,0:00:08.00,Default,,0,0,0,karaoke,{\\k90}moon{\\k90}light"]
    for syllable in ("moon", "light"):
        karaoke_events += [f"Dialogue: {layer},0:00:06.00,0:00:08.00,Default,,0,0,0,fx,{syllable}" for layer in (0, 1)]
    assert parse_subtitles(tmp_path, "a.ass", ASS + "\n".join(karaoke_events))[2:] == [(6, 8, None, "moonlight")]


def test_malformed_timestamp_raises_instead_of_dropping_the_cue(tmp_path):
    with pytest.raises(InputError, match=r"a\.srt:6: cannot parse the timestamps"):
        parse_subtitles(tmp_path, "a.srt", SRT.replace("00:00:04,000", "00:0x:04,000"))


def test_rolling_captions_give_each_line_once_at_its_first_cue(tmp_path):
    cues = [
        ("01.000", "02.990", " \nthe<00:00:01.500><c> tide</c>"),
        ("02.990", "03.000", "the tide\n "),
        ("03.000", "04.990", "the tide\nis<00:00:03.500><c> turning</c>"),
        ("04.990", "05.000", "is turning\n "),
        ("05.000", "07.000", "is turning\nnow"),
        ("07.000", "09.000", "now"),
    ]
    text = "".join(f"00:00:{start} --> 00:00:{end}\n{rows}\n\n" for start, end, rows in cues)
    utterances = parse_subtitles(tmp_path, "a.vtt", f"WEBVTT\n\n{text}")
    assert {(start, end, utterance) for start, end, _, utterance in utterances} == {
        (1, 2.99, "the tide"),
        (3, 4.99, "is turning"),
        (5, 9, "now"),
    }


@pytest.mark.parametrize("word_count", range(1, 6))
def test_line_with_word_timestamps_keeps_its_span_at_any_length(tmp_path, word_count):
    timed_text = "go" + "".join(f"<00:00:0{4 + index}.500><c> on</c>" for index in range(word_count - 1))
    plain_text = "go" + " on" * (word_count - 1)
    cues = [(1, 3.99, " \nwell"), (3.99, 4, "well\n "), (4, 8.99, f"well\n{timed_text}"), (8.99, 9, f"{plain_text}\n ")]
    text = "WEBVTT\n\n"
    for start, end, rows in cues:
        text += f"{format_timestamp(start)} --> {format_timestamp(end)}\n{rows}\n\n"
    assert parse_subtitles(tmp_path, "a.vtt", text) == [(1, 3.99, None, "well"), (4, 8.99, None, plain_text)]


@pytest.mark.parametrize(
    "cue_texts",
    [
        ["<b>We</b> sail tonight", "We <b>sail</b> tonight", "We sail <b>tonight</b>"],
        ["<font color=red>We</font> sail tonight", "<font color=red>We sail</font> tonight", "We sail tonight"],
        ["We", "We sail", "We sail tonight"],
    ],
)
def test_word_by_word_cues_give_one_utterance_per_repetition(tmp_path, cue_texts):
    expected = [(0, 6, None, "We sail tonight"), (6, 12, None, "We sail tonight")]
    assert parse_subtitles(tmp_path, "a.srt", make_srt(*cue_texts, *cue_texts)) == expected


@pytest.mark.parametrize("rolling_texts", [["Oh.", "What?", "Fire!", "Run!"], ["Oh.", "The barn is burning.", "Run!"]])
@pytest.mark.parametrize("rows_per_cue", [2, 3])
def test_few_rolling_cues_among_ordinary_cues_are_deduplicated(tmp_path, rolling_texts, rows_per_cue):
    ordinary_texts = [f"Line {index}." for index in range(20)]
    rolling_cues = [
        "\n".join(rolling_texts[max(0, end - rows_per_cue) : end]) for end in range(1, len(rolling_texts) + 1)
    ]
    utterances = parse_subtitles(tmp_path, "a.srt", make_srt(*ordinary_texts, *rolling_cues))
    assert utterances == [
        (2 * index, 2 * index + 2, None, text) for index, text in enumerate([*ordinary_texts, *rolling_texts])
    ]


@pytest.mark.parametrize(
    "cue_texts",
    [
        ["No."] * 4,
        ["I love you.", "I love you."],
        ["I <i>love</i> you.", "I love you."],
        ["<i>Who is there?</i>", "Who is there?"],
        ["No.", "No.\nPlease."],
        ["No.", "No. No.", "No. No. No."],
        ["- Hi.\n- Hi."] * 4,
        ["- Bye.\n- See you later.", "- See you later.\n- Bye."],
        ["ANN: So help me God.", "BO: So help me God.\nANN: Thanks."],
        ["Row, row,\nrow your boat"] * 3,
    ],
)
def test_repeated_speech_is_not_deduplicated(tmp_path, cue_texts):
    expected_turns = [line[2:] for text in cue_texts for line in parse_subtitles(tmp_path, "a.srt", make_srt(text))]
    assert [line[2:] for line in parse_subtitles(tmp_path, "a.srt", make_srt(*cue_texts))] == expected_turns
