import datetime
import io
import re
import time
import tracemalloc
import zipfile

import openpyxl
import pytest

from phmr.corpus.formats.dataset_reader import parse_dataset


def write_workbook(directory, rows, formats=(), edit_xml=lambda xml: xml):
    """Write `rows` to `behaviors.xlsx`, with number `formats` by cell. `edit_xml` transforms the sheet's XML."""
    workbook = openpyxl.Workbook()
    for row in [("clip", "start", "end", "text"), *rows]:
        workbook.active.append(row)
    for cell, number_format in dict(formats).items():
        workbook.active[cell].number_format = number_format
    buffer = io.BytesIO()
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(directory / "behaviors.xlsx", "w") as destination:
        for name in source.namelist():
            content = source.read(name)
            destination.writestr(name, edit_xml(content) if name.endswith("sheet1.xml") else content)
    return directory


def read_behavior_spans(directory):
    parsed = parse_dataset(directory)
    assert [problem.kind for problem in parsed.problems] == []
    return [(name, line.start, line.end) for name, clip in parsed.dataset.clips.items() for line in clip.behaviors]


@pytest.mark.parametrize(
    ("value", "number_format", "expected_name"),
    [
        (2.1, "0.00", "2.10"),
        (2.1, "General", "2.1"),
        (7, "000", "007"),
        (7, '"ep"00', "ep07"),
        (103, r"\S00\E00", "S01E03"),
        (datetime.datetime(2024, 3, 9), "yyyy-mm-dd", "2024-03-09"),
    ],
)
def test_clip_name_uses_the_displayed_text_and_time_uses_the_exact_value(tmp_path, value, number_format, expected_name):
    write_workbook(tmp_path, [(value, 1.25, 1234.5, "sits")], {"A2": number_format, "B2": "0", "C2": "#,##0"})
    assert read_behavior_spans(tmp_path) == [(expected_name, 1.25, 1234.5)]


@pytest.mark.parametrize(
    ("hours", "number_formats", "expected_span"),
    [
        ((1 + 23 / 60, 2), ("h:mm", "h:mm"), (83, 120)),
        ((23.5, 25.5), ("h:mm", "[h]:mm:ss"), (1410, 1530)),
        ((24, 49), ("h:mm", "h:mm"), (1440, 2940)),
        ((2, 31), ("[h]:mm:ss", "[h]:mm:ss"), (120, 1860)),
        ((83.5 / 3600, 1.5), ("mm:ss.0", "h:mm:ss"), (83.5, 5400)),
    ],
)
def test_minutes_and_seconds_stored_as_hours_and_minutes_are_recovered(tmp_path, hours, number_formats, expected_span):
    write_workbook(tmp_path, [("ep1", hours[0] / 24, hours[1] / 24, "sits")], zip(("B2", "C2"), number_formats))
    assert read_behavior_spans(tmp_path) == [("ep1", *expected_span)]


def test_distant_formatted_cell_uses_little_memory(tmp_path):
    write_workbook(tmp_path, [("ep1", 1, 2, "sits", None, "a comment")], {"XFD1048576": "0.0"})
    tracemalloc.start()
    spans = read_behavior_spans(tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert spans == [("ep1", 1, 2)]
    assert peak_bytes < 20e6


def test_rows_beyond_the_declared_dimension_are_read(tmp_path):
    write_workbook(
        tmp_path,
        [("ep1", second, second, "sits") for second in range(5)],
        edit_xml=lambda xml: re.sub(b"A1:D6", b"A1:B2", xml),
    )
    assert len(read_behavior_spans(tmp_path)) == 5


@pytest.mark.parametrize("corrupt_xml", [lambda xml: xml[:-90], lambda xml: xml.replace(b"<v>1</v>", b"<v>x</v>")])
def test_corrupt_sheet_is_reported_as_one_single_line_error(tmp_path, corrupt_xml):
    (problem,) = parse_dataset(write_workbook(tmp_path, [("ep1", 1, 2, "sits")], edit_xml=corrupt_xml)).problems
    assert re.fullmatch(r".*behaviors\.xlsx: not a readable \.xlsx workbook.*", str(problem))


def test_text_time_with_an_ambiguous_comma_is_rejected(tmp_path):
    problems = parse_dataset(write_workbook(tmp_path, [("ep1", "1,200", "1,204", "Ana waves.")])).problems
    assert "could be a decimal or thousands" in problems[0].cause


@pytest.mark.parametrize(
    "extra_rows",
    [
        "".join(f'<row r="{row}"><c r="XFD{row}" s="0"/></row>' for row in range(3, 10_000)),
        "".join(f'<row r="{row}"><c r="AMJ{row}" s="0"/></row>' for row in range(3, 10_000)),
        "".join(f'<row r="{row}"><c r="AMJ{row}"><v>1</v></c></row>' for row in range(3, 2000)),
        '<row r="1048576"><c r="XFD1048576" s="0"/></row>',
    ],
    ids=["last column", "last column read", "distant values", "last row"],
)
def test_distant_cells_and_an_inflated_dimension_are_parsed_quickly(tmp_path, extra_rows):
    def add_rows(xml):
        xml = re.sub(rb'<dimension ref="[^"]*"', b'<dimension ref="A1:XFD1048576"', xml)
        return xml.replace(b"</sheetData>", f"{extra_rows}</sheetData>".encode())

    write_workbook(tmp_path, [("ep1", 1, 2, "Al waves.")], edit_xml=add_rows)
    start = time.process_time()
    assert read_behavior_spans(tmp_path) == [("ep1", 1, 2)]
    assert time.process_time() - start < 2
