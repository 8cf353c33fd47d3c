import html
import itertools
import random
import time

import pytest

from phmr.core import limits
from phmr.core.errors import InputError
from phmr.importers.scripts.elements import Direction, Heading, Speech
from phmr.importers.scripts.files import NotAScriptError, read_script, read_scripts

SCREENPLAY = """\
                    THE LAST FERRY
                    a second draft

12     INT. HARBOUR OFFICE - NIGHT                             12

       Mara counts the tickets twice, then sweeps all of them
       into the drawer.                                        *

                           MARA
                 We are four short, and the boat
                 leaves at six.
                      (sighs)
                 Again.

                           OTTO (V.O.)
                 Then somebody has been swimming
                 across, and I want to know who
                           (MORE)

                                                               14.

       CONTINUED:

                           OTTO (CONT'D)
                 it is.

       Otto climbs in through the window and shakes off the rain.

                           MARA
                 You could have used the door.
"""
EXPECTED_TURNS = [
    ("MARA", "We are four short, and the boat leaves at six. Again."),
    ("OTTO", "Then somebody has been swimming across, and I want to know who it is."),
    ("MARA", "You could have used the door."),
]
FOUNTAIN = """\
Title: The Last Ferry

INT. HARBOUR OFFICE - NIGHT #12#

Mara counts the tickets twice, then sweeps all of them into the drawer. [[Check the number.]]

MARA
We are four short, and the boat leaves at *six*.
(sighs)
Again.

OTTO (V.O.) ^
Then somebody has been swimming across, and I want to know who it is.

Otto climbs in through the window and shakes off the rain.

MARA
You could have used the door.
"""
TRANSCRIPT = """\
Written by: Nobody

[Scene: The harbour office. Mara counts the tickets twice, then sweeps all of them into the drawer.]

MARA: We are four short, and the boat
leaves at six. (sighs) Again.
OTTO (on the radio):

Then somebody has been swimming across, and I want to know who it is.
(Otto climbs in through the window and
shakes off the rain.)
Commercial Break
MARA: You could have used the door.
"""


def write_pdf(path, text):
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(str(path))
    for page in text.split("CONTINUED:"):
        canvas.setFont("Courier", 12)
        for number, line in enumerate(page.split("\n")):
            canvas.drawString(40 + 7.2 * (len(line) - len(line.lstrip())), 760 - 12 * number, line.strip())
        canvas.showPage()
    canvas.save()


UNINDENTED_SCREENPLAY = "\n".join(line.strip() for line in SCREENPLAY.split("\n"))
SCREENPLAY_HTML = html.escape(SCREENPLAY).replace("MARA", "<b>MARA</b>")
SCRIPT_FILES = {
    "typed.txt": SCREENPLAY,
    "tabs.txt": SCREENPLAY.replace(" " * 8, "\t"),
    "flat.txt": UNINDENTED_SCREENPLAY,
    "run-together.txt": UNINDENTED_SCREENPLAY.replace("it is.\n\n", "it is.\n"),
    "typed.html": f"<html><script>a = 'X: y'</script><pre>{SCREENPLAY_HTML}</pre>",
    "typed.pdf": SCREENPLAY,
    "script.fountain": FOUNTAIN,
    "transcript.txt": TRANSCRIPT,
    "transcript.html": "".join(
        f"<p>{line.replace('MARA:', '<b>MARA:</b>')}</p>" for line in TRANSCRIPT.split("\n\n")
    ).replace("\n", "<br>"),
}


JUNK_TOKENS = [b"(", b"[", b")", b":", b"*", b"_", b" ", b"\n", b"A", b"1 ", b"\0", b"<b>", b"/*", b"( "]


def write_script(directory, name, text):
    path = directory / name
    if path.suffix == ".pdf":
        write_pdf(path, text)
    else:
        path.write_text(text, encoding="utf-8")
    return path


def merge_speeches(script):
    """Return (speaker, text) for each run of consecutive speeches by one speaker."""
    turns = []
    for speaker, speeches in itertools.groupby(script.speeches, key=lambda speech: speech.speaker):
        turns.append((speaker, " ".join(speech.text for speech in speeches)))
    return turns


def corrupt_bytes(content, rng):
    """Delete, randomize, overwrite or repeat up to six random ranges of `content`."""
    content = bytearray(content)
    for _ in range(rng.randint(1, 6)):
        start = rng.randrange(len(content) + 1)
        length = rng.choice([1, 5, 60, 400])
        token = rng.choice(JUNK_TOKENS)
        span = slice(start, start + length)
        content[span] = rng.choice([b"", rng.randbytes(length), token * rng.choice([1, 30, 3000]), content[span] * 3])
    return bytes(content)


@pytest.mark.parametrize("name", SCRIPT_FILES)
def test_all_formats_yield_same_turns_and_directions(tmp_path, name):
    script = read_script(write_script(tmp_path, name, SCRIPT_FILES[name]))
    directions = " ".join(element.text for element in script.elements if isinstance(element, Direction))
    assert merge_speeches(script) == EXPECTED_TURNS
    assert "Mara counts the tickets twice, then sweeps all of them into the drawer." in directions
    assert "Otto climbs in through the window and shakes off the rain." in directions
    assert Direction("sighs", "MARA") in script.elements
    assert isinstance(script.elements[0], Heading)
    assert not any(word in directions for word in ("*", "14.", "CONTINUED", "MORE", "Check", "Nobody"))


def test_dual_dialogue_is_split_into_columns(tmp_path):
    dual_dialogue = """
              MARA                            OTTO
        Don't you dare touch            It was only the one
        that drawer.                    ticket, I swear
                                        to you.
    """
    assert read_script(write_script(tmp_path, "a.txt", SCREENPLAY + dual_dialogue)).elements[-2:] == [
        Speech("MARA", "Don't you dare touch that drawer."),
        Speech("OTTO", "It was only the one ticket, I swear to you."),
    ]


def test_unparsed_words_lower_parsed_fraction(tmp_path):
    clean_path = write_script(tmp_path, "clean.txt", TRANSCRIPT)
    noisy_path = write_script(tmp_path, "noisy.txt", TRANSCRIPT + "\nback to the index page\n" * 14)
    assert read_script(clean_path).parsed_fraction > 0.9
    assert 0.4 < read_script(noisy_path).parsed_fraction < 0.6


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("README.txt", "Source: a fan site\nLicence: none\n\nThese were saved in spring.", "is not a script"),
        ("empty.txt", "", "is not a script"),
        ("scan.pdf", "", "no text layer"),
        ("script.docx", TRANSCRIPT, "save the script as text"),
    ],
)
def test_non_script_error_names_file_and_reason(tmp_path, name, text, expected_message):
    with pytest.raises(NotAScriptError, match=f"{name}: .*{expected_message}"):
        read_script(write_script(tmp_path, name, text))


def test_oversized_script_is_rejected_before_any_is_parsed(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(limits.SCRIPT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 16 MiB") as raised:
        read_scripts([write_script(tmp_path, "a.txt", SCREENPLAY), tmp_path / "huge.txt"])
    assert not isinstance(raised.value, NotAScriptError)


@pytest.mark.parametrize("name", SCRIPT_FILES)
def test_corrupt_script_imports_or_raises_single_line_error(tmp_path, name):
    from phmr.stages.importing import import_show

    rng = random.Random(name)
    path = write_script(tmp_path, name, SCRIPT_FILES[name])
    valid_content = path.read_bytes()
    success_count = 0
    for trial in range(40):
        path.write_bytes(corrupt_bytes(valid_content, rng))
        start_time = time.process_time()
        try:
            summary = import_show(None, None, tmp_path / str(trial), scripts=path)
            success_count += summary.counts["utterances"] > 0
        except InputError as error:
            assert name in str(error)
            assert "\n" not in str(error)
        assert time.process_time() - start_time < 5
    assert success_count


def test_voice_cue_resolves_to_character_and_title_is_not_a_cue(tmp_path):
    title = "                           MARA\n                 Written by Nobody\n\n"
    path = write_script(tmp_path, "a.txt", title + SCREENPLAY.replace("OTTO (V.O.)", "OTTO'S VOICE"))
    assert [speech.speaker for speech in read_script(path).speeches] == ["MARA", "MARA", "OTTO", "OTTO", "MARA"]
