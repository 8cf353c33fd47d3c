import csv
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from phmr.features.video.seeking import seek_frames
from phmr.report.plots import plot_intervals
from phmr.report.table import Table
from phmr.report.templates import render_code_spans

from fixtures import FAST_OPTIONS, get_frame_passthrough_options, read_rows, run_cli, run_ffmpeg, write_rows

MARKUP_TEXTS = ["<script>alert(1)</script>", "=1+1", "50% & $x_1"]


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def test_text_cells_are_escaped_in_every_export_format():
    table = Table("t", "T", ["Text", "Number"], [[text, -1.25] for text in [*MARKUP_TEXTS, "a|b"]])
    assert list(csv.reader(table.to_csv().splitlines()))[2] == ["'=1+1", "-1.25"]
    assert r"50\% \& \$x\_1 & -1.2 \\" in table.to_latex()
    assert r"\textless{}script\textgreater{}" in table.to_latex()
    assert r"| \<script\>alert(1)\</script\> |" in table.to_markdown()
    assert r"| a\|b |" in table.to_markdown()


def test_page_is_self_contained_and_escapes_dialogue(phmr, text_show):
    rows = read_rows(text_show / "dialogue.jsonl")
    utterance = " ".join(sorted(MARKUP_TEXTS, reverse=True))
    write_rows(text_show / "dialogue.jsonl", [row | {"text": utterance} for row in rows])
    report = Path(phmr("run", text_show).json["report"])
    page = PageParser(report)
    assert page.tags.count("script") == 1
    assert utterance in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert page.text.index("synthetic") < page.text.index("Verdicts") < page.text.index("Table 3")
    assert page.tags.count("details") == 24
    cells = {cell for row in csv.reader((report.parent / "tables/answers.csv").open()) for cell in row}
    assert f"'{utterance}" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_header_states_the_results_and_each_question_has_a_person(finished_run):
    summary = finished_run[1].json
    text = Path(summary["report"]).read_text(encoding="utf-8")
    header, browser = text.split("</header>")
    assert f"The PRM model has {summary['accuracy']['test']:.0%} accuracy on 24 test questions." in header
    assert all(phrase in header for phrase in ("Does knowing personality help?", "2 groups", "trained once"))
    assert browser.count('data-outcome="correct"') == round(24 * summary["accuracy"]["test"])
    assert len(set(re.findall(r'data-person="(\w+)"', browser))) == 8
    assert 24 <= browser.count('<img src="data:image/jpeg') <= 48


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_thumbnail_frame_lies_within_the_requested_span(tmp_path, suffix):
    """The video stream starts 2 s after the audio, and each frame's brightness encodes its timestamp."""
    video_input = ["-f", "lavfi", "-i", "color=size=64x48:rate=10:duration=7,format=gray,geq=lum='25*(T+2)'"]
    delayed_encoding = ["-vf", "setpts=PTS+2/TB", *get_frame_passthrough_options(), "-c:v", "mpeg2video", "-q:v", 1]
    path = tmp_path / f"late.{suffix}"
    run_ffmpeg(*video_input, "-f", "lavfi", "-i", "sine=d=9", *delayed_encoding, "-c:a", "aac", path)
    frames = seek_frames(path, [(0, 1.5), (3, 4.5), (7.5, 9)], 3)
    assert list(frames) == [(3, 4.5), (7.5, 9)]
    for (start, end), (time, frame) in frames.items():
        assert start < time < end
        assert np.mean(frame) / 25 == pytest.approx(time, abs=0.2)


def test_control_characters_are_dropped_from_every_export():
    text = "\x07=a\x1b\x9b\x7f\nb"
    table = Table("t", text, [text], [[text]], text)
    assert table.to_csv() == "'=a b\n'=a b\n"
    assert table.to_markdown().count("=a b") == table.to_latex().count("=a b") == 4


def test_backticks_in_user_text_are_not_rendered_as_code():
    html = render_code_spans("<i>`Bo`</i> and Ann`s lack `a<b`.", {"`Bo`", "Ann`s"})
    assert html == "&lt;i&gt;`Bo`&lt;/i&gt; and Ann`s lack <code>a&lt;b</code>."


def test_uninformative_intervals_are_not_plotted():
    def plot_rows(*rows):
        return plot_intervals(
            Table("t", "T", ["Model", "Accuracy", "95% low", "95% high"], rows), "Accuracy", "Percent"
        )

    assert not plot_rows(["First", 30.0, 0.6, 96.0], ["Second", 25.0, 3.0, 76.0])
    svg = plot_rows(["First", 30.0, 20.0, 40.0], ["Second", 25.0, 15.0, 35.0], ["Third", 25.0, 0.0, 100.0])
    assert "Second" in svg and "Third" not in svg


@pytest.fixture(scope="module")
def single_group_run(server, small_show, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one-group")
    dataset = shutil.copytree(small_show, directory / "show", ignore=shutil.ignore_patterns("videos"))
    clips = (dataset / "clips.csv").read_text()
    (dataset / "clips.csv").write_text(clips.replace("ep06,test", "ep06,train"))
    (dataset / "dataset.toml").write_text('note = "My `own` note.\\u0007"')
    return run_cli("run", dataset, "--workspace", directory / "workspace", *FAST_OPTIONS, "--json").json


def test_single_test_group_has_no_intervals(single_group_run):
    html = Path(single_group_run["report"]).read_text(encoding="utf-8")
    assert "12 test questions from 1 group." in html
    assert "with 95% interval" not in html
    for name in ("accuracy", "verdicts", "characters"):
        assert {row["95% high"] for row in single_group_run["tables"][name]} == {None}


def test_header_renders_code_spans_except_in_the_dataset_note(single_group_run):
    header = Path(single_group_run["report"]).read_text(encoding="utf-8").split("</header>")[0]
    assert "<code>phmr study" in header
    assert "<li>My `own` note.</li>" in header
    assert header.count("`") == 2


def test_incorrect_answer_shows_the_prediction_and_the_gold_answer(single_group_run):
    report = Path(single_group_run["report"])
    questions = re.findall(r"<details.*?</details>", report.read_text(encoding="utf-8"), re.DOTALL)
    answers = list(csv.DictReader((report.parent / "tables/answers.csv").read_text().splitlines()))
    assert any(row["Chosen option"] != row["Right option"] for row in answers)
    for html, row in zip(questions, answers, strict=True):
        outcome = "correct" if row["Chosen option"] == row["Right option"] else "incorrect"
        assert f">{outcome}</span> {row['Chosen option']}" in html
        assert f'{row["Chosen option"]} <span class="tag predicted">' in html


def test_no_table_on_the_page_has_more_than_ten_columns(finished_run):
    html = Path(finished_run[1].json["report"]).read_text(encoding="utf-8")
    assert max(header.count("</th>") for header in re.findall(r"<tr><th.*", html)) <= 10
    assert "J/P right" in html
