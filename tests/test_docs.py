"""The docs' links and their settings file match the product."""

import re
from pathlib import Path

import pytest

from phmr.stages.settings import load_settings

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_every_relative_link_has_a_target(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file_name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / file_name if file_name else page
        assert target.exists(), file_name
        assert not anchor or anchor in list_anchors(target), f"{file_name}#{anchor}"


def test_the_reference_settings_file_is_the_paper_preset(tmp_path):
    settings_text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.DOTALL)[1]
    (tmp_path / "settings.toml").write_text(settings_text)
    documented, expected = load_settings("demo", tmp_path / "settings.toml"), load_settings("paper")
    assert documented.replace(train_by_input={}) == expected.replace(train_by_input={})
