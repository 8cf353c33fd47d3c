import sys

import pytest

from phmr.core.errors import InputError
from phmr.core.plugins import PluginReference

READ_EXPRESSION = 'open(Path(__file__).parent / "lists/words.txt").read()'
READS_ON_IMPORT = f"from pathlib import Path\nWORDS = {READ_EXPRESSION}\nclass Mine:\n    words = WORDS\n"
READS_IN_CONSTRUCTOR = (
    f"from pathlib import Path\nclass Mine:\n    def __init__(self):\n        self.words = {READ_EXPRESSION}\n"
)


@pytest.fixture
def words(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/words.txt").write_text("one")
    return tmp_path / "lists/words.txt"


def load_source(directory, source):
    (directory / "mine.py").write_text(source)
    return PluginReference.parse(f"{directory}/mine.py:Mine").load()


@pytest.mark.parametrize("source", [READS_ON_IMPORT, READS_IN_CONSTRUCTOR])
def test_undeclared_read_is_rejected_on_every_load(source, words, tmp_path):
    for _ in range(2):
        with pytest.raises(InputError, match=r'mine.py: uses .* DATA_FILES = \["lists/words.txt"\]'):
            load_source(tmp_path, source).build()
    assert words.read_text() == "one"


@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("more/far_helper.py", 'import sys; sys.path.insert(0, str(HERE / "more")); import far_helper'),
        ("conf.py", 'import runpy; runpy.run_path(HERE / "conf.py")'),
        (".settings/width", '(HERE / ".settings/width").read_text()'),
        ("weights.safetensors", 'WEIGHTS = HERE / "weights.safetensors"'),
    ],
)
def test_indirect_file_use_is_rejected_until_declared(name, statement, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("WIDTH = 2")
    source = f"from pathlib import Path\nHERE = Path(__file__).parent\n{statement}\nclass Mine: ...\n"
    with pytest.raises(InputError, match=f"uses {name}"):
        load_source(tmp_path, source)
    assert name in load_source(tmp_path, f"DATA_FILES = [{name!r}]\n{source}").read_files()


def test_undeclared_read_is_rejected_for_a_module_on_sys_path(words, tmp_path, monkeypatch):
    (tmp_path / "reads_words.py").write_text(READS_ON_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="DATA_FILES"):
        PluginReference.parse("reads_words:Mine").load()


@pytest.mark.parametrize("source", [READS_ON_IMPORT, READS_IN_CONSTRUCTOR])
@pytest.mark.parametrize("declaration", ['["lists/words.txt"]', '("lists",)', '"lists/words.txt"', '["{}"]'])
def test_declared_file_is_hashed_and_bundled(source, declaration, words, tmp_path):
    source = f"DATA_FILES = {declaration.format(words)}\n{source}"
    first = load_source(tmp_path, source)
    assert first.build().words == "one"
    assert first.read_files().get("lists/words.txt") == (None if "{}" in declaration else b"one")
    words.write_text("three")
    second = load_source(tmp_path, source)
    assert second.build().words == "three"
    assert second.code_hash != first.code_hash
    words.write_text("one")
    assert load_source(tmp_path, source).code_hash == first.code_hash


def test_writes_and_library_reads_need_no_declaration(words, tmp_path, monkeypatch):
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/config").write_text("cached")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/reading_library.py").write_text(f"WORDS = open({str(words)!r}).read()")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.chdir(tmp_path)
    source = """
import reading_library

class Mine:
    def __init__(self, weights):
        for mode in ("w", "a", "w+"):
            open("log.txt", mode).close()
        self.read = [reading_library.WORDS, open(".cache/config").read(), open(weights).read()]
"""
    assert load_source(tmp_path, source).build([words], weights=words).read == ["one", "cached", "one"]


@pytest.mark.parametrize(
    ("declaration", "expected_error"),
    [
        ('["absent.txt"]', "there is no"),
        ('["lists/" + "words.txt"]', "string literals"),
        ('["../words.txt"]', "inside this file's directory"),
        ('["."]', "inside this file's directory"),
    ],
)
def test_invalid_declaration_is_rejected(declaration, expected_error, words, tmp_path):
    with pytest.raises(InputError, match=expected_error):
        load_source(tmp_path, f"DATA_FILES = {declaration}\n{READS_ON_IMPORT}")
