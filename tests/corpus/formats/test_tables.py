import pytest

from phmr.core import limits
from phmr.corpus.formats.dataset_reader import parse_dataset

from fixtures import write_rows

CANONICAL_CSV = "id,clip,start,end,option_a,option_b,answer\nq1,ep1,1.5,83,Zoë sits,Zoë stands,1\n"


def write_and_parse_dataset(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_dataset(directory)


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV.replace(",", ";").replace("1.5", "1,5"),
        CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
        CANONICAL_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        "Questions of season one\n\n" + CANONICAL_CSV.replace("\nq1", "\n,,,\n\nq1"),
        CANONICAL_CSV.replace("id,clip,start,end,option_a", "ID, Clip ,START,End,Option A"),
        CANONICAL_CSV.replace("83", "1:23").replace(",1\n", ",B\n"),
        CANONICAL_CSV.replace("ë", "e\u0308"),
        CANONICAL_CSV.encode("cp1252"),
        CANONICAL_CSV.replace("1.5", "１．５"),
        f"```csv\n{CANONICAL_CSV}```\n",
        CANONICAL_CSV.replace("Zoë sits", "\x1b[32mZoë sits\x1b[0m").replace("stands", "stands\0"),
    ],
)
def test_delimiter_encoding_and_layout_variants_parse_identically(tmp_path, content):
    expected = write_and_parse_dataset(tmp_path, "questions.csv", CANONICAL_CSV).dataset
    assert (expected.questions[0].end, expected.questions[0].options[1]) == (83, "Zoë stands")
    parsed = write_and_parse_dataset(tmp_path, "questions.csv", content)
    assert parsed.problems == []
    assert parsed.dataset == expected


@pytest.mark.parametrize("name", ["Gifa 👨\u200d🔧 ✅", "奎扁德扯" * 6, "Zoë"])
def test_short_utf8_file_is_not_detected_as_another_encoding(tmp_path, name):
    parsed = write_and_parse_dataset(
        tmp_path, "characters.csv", f"name,mbti,aliases\n{name},INTJ,Dr. Müller;Zo\nBo,ESFP,\n"
    )
    assert name in {character.name for character in parsed.dataset.characters}


@pytest.mark.parametrize("cell", ['"1,300.5"', '"1.300,5"', '"1 300,5"'])
def test_time_may_have_a_thousands_separator(tmp_path, cell):
    assert (
        write_and_parse_dataset(tmp_path, "questions.csv", CANONICAL_CSV.replace("83", cell)).dataset.questions[0].end
        == 1300.5
    )


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("Hélène", "Agnès", "Noël", "Begoña", "Françoise", "Søren")),
        *((name, "cp1250") for name in ("Łukasz", "Čeněk", "Michał")),
        ("Наташа", "cp1251"),
        ("さくら", "cp932"),
    ],
)
def test_short_character_list_in_a_legacy_code_page_is_decoded(tmp_path, name, encoding):
    content = f"name,mbti,aliases\r\n{name},INTJ,\r\nBo,ESFP,\r\n".encode(encoding)
    assert write_and_parse_dataset(tmp_path, "characters.csv", content).dataset.types() == {name: "INTJ", "Bo": "ESFP"}


def test_settings_file_name_is_case_insensitive(tmp_path):
    assert (
        write_and_parse_dataset(tmp_path, "Dataset.TOML", "dialogue_margin = 5").dataset.settings.dialogue_margin == 5
    )


def test_mbti_type_is_case_insensitive_and_may_have_a_suffix(tmp_path):
    parsed = write_and_parse_dataset(tmp_path, "characters.csv", "name,mbti,aliases\nAnn,intj-a,Dr. Lee;Annie\nBo,,\n")
    assert parsed.dataset.types() == {"Ann": "INTJ"}


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("q2,ep1,5,4,a,b,0", "before"),
        ("q2,ep1,soon,4,a,b,0", "not a time"),
        ('q2,ep1,"1,234",2000,a,b,0', "decimal or thousands"),
        ("q2,ep1,1,4,a,b,2", "count from 0"),
        ("q1,ep1,1,4,a,b,0", "already used on line 2"),
        ("q2,../up,1,4,a,b,0", "plain file name"),
        ("q2,ep1,1,9000000,a,b,0", "milliseconds"),
        ("q2,ep1,1,4,one, two,three,0", "quote text"),
        (f"q2,ep1,1,4,{'a' * (limits.TEXT_CHARACTERS + 1)},b,0", "limit"),
    ],
    ids=range(9),
)
def test_invalid_row_is_reported_with_file_line_and_message(tmp_path, row, expected_message):
    (problem,) = write_and_parse_dataset(tmp_path, "questions.csv", f"{CANONICAL_CSV}{row}\n").problems
    assert (problem.file, problem.line) == (str(tmp_path / "questions.csv"), 3)
    assert expected_message in problem.cause


def test_all_problems_are_reported_in_one_pass(tmp_path):
    (tmp_path / "characters.csv").write_text("name,mbti\nAnn,XXXX\n")
    (tmp_path / "dataset.toml").write_text("dialog_margin = 1\n")
    (tmp_path / "clips.csv").write_text("clip,group,split\na,g,train\nb,g,test\n")
    oversized_question = {"id": 1, "clip": "a", "start": 0, "end": 1, "options": list("x" * (limits.OPTIONS + 1))}
    write_rows(tmp_path / "questions.jsonl", [oversized_question])
    problems = write_and_parse_dataset(tmp_path, "dialogue.jsonl", "{oops\n").problems
    messages = " | ".join(problem.cause for problem in problems)
    for expected in ("16 MBTI types", "no such setting", "two splits", "2 to 26 options", "not valid JSON"):
        assert expected in messages
