import pytest

from phmr.core.errors import InputError, WorkError
from phmr.core.plugins import PluginReference, detect_source_edits, parse_references


def load_plugin(name):
    return PluginReference.parse(name).load()


def test_library_from_another_environment_is_not_a_plugin_source(tmp_path, monkeypatch):
    for directory, module in (("shared/site-packages", "shared_library"), ("helpers", "custom_helper")):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / f"{module}.py").write_text("")
        monkeypatch.syspath_prepend(tmp_path / directory)
    (tmp_path / "mine.py").write_text("import json, shared_library, custom_helper\nclass Mine: ...\n")
    assert set(load_plugin(f"{tmp_path}/mine.py:Mine").read_files()) == {"mine.py", "custom_helper.py"}


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("plain_directory", "from plain_directory import heads\n"),
        ("dotted_directory", "import dotted_directory.heads\n"),
        ("late_package", "def build():\n    from late_package import heads\n"),
    ],
)
def test_helper_module_is_a_source_for_every_import_style(package, source, tmp_path, monkeypatch):
    (tmp_path / package).mkdir()
    (tmp_path / package / "heads.py").write_text("")
    if package == "late_package":
        (tmp_path / package / "__init__.py").write_text("raise RuntimeError('It was run')")
        monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(f"{source}class Mine: ...\n")
    assert f"{package}/heads.py" in load_plugin(f"{tmp_path}/mine.py:Mine").read_files()


def write_plugin(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return f"{directory}/mine.py:Mine"


@pytest.mark.parametrize(
    ("imports", "scale", "files"),
    [
        ("from sizes import SCALE", "SCALE", {}),
        ("import parts.outer", "parts.outer.SCALE", {"parts/outer.py": "from sizes import *"}),
        ("import parts.outer as outer", "outer.SCALE", {"parts/outer.py": "from sizes import SCALE"}),
        (
            "from parts import SCALE",
            "SCALE",
            {"parts/__init__.py": "from .inner import SCALE", "parts/inner.py": "from sizes import SCALE"},
        ),
    ],
)
@pytest.mark.parametrize("is_deferred_import", [False, True])
def test_sibling_modules_are_isolated_per_directory_and_version(
    imports, scale, files, is_deferred_import, tmp_path, monkeypatch
):
    module_imports = "" if is_deferred_import else imports
    function_imports = imports if is_deferred_import else ""
    source = f"{module_imports}\nclass Mine:\n    def scale():\n        {function_imports}\n        return {scale}\n"
    files = files | {"mine.py": source}
    monkeypatch.syspath_prepend(tmp_path / "first")  # Like a notebook's working directory.
    plugins = [
        load_plugin(write_plugin(tmp_path / directory, files | {"sizes.py": f"SCALE = {value}"}))
        for directory, value in (("first", 1), ("copy", 2), ("first", 3), ("moved", 1))
    ]
    assert [plugin.model_class.scale() for plugin in plugins] == [1, 2, 3, 1]
    assert len({plugin.code_hash for plugin in plugins}) == 3 and plugins[0].code_hash == plugins[3].code_hash
    assert set(plugins[0].read_files()) == {*files, "sizes.py"}


def test_installed_package_takes_precedence_over_a_namespace_directory(tmp_path):
    files = {"mine.py": "from json import decoder\nclass Mine: ...", "json/decoder.py": "1 / 0"}
    assert set(load_plugin(write_plugin(tmp_path, files)).read_files()) == {"mine.py"}


@pytest.mark.parametrize(
    ("helper", "expected_error"),
    [
        ("\n1 / 0", r"helper.py:2: ZeroDivisionError"),
        ("\ndef", r"SyntaxError.*helper.py, line 2"),
        ("", r"mine.py:1: ImportError: cannot import name 'part' from 'helper'"),
    ],
)
def test_import_error_names_the_helper_file_and_line(helper, expected_error, tmp_path):
    with pytest.raises(InputError, match=expected_error):
        load_plugin(write_plugin(tmp_path, {"mine.py": "from helper import part", "helper.py": helper}))


@pytest.mark.parametrize("location", ["released_package.networks", "{}/released_package.networks"])
def test_code_hash_of_a_package_is_that_of_the_release(location, tmp_path, monkeypatch):
    files = {
        "released_package/__init__.py": "",
        "released_package/networks.py": "import phmr.models.spec\nfrom . import sizes\nclass Mine: ...\n",
        "released_package/sizes.py": "DATA_FILES = ['lists']\n",
        "released_package/lists/words.txt": "one two\n",
    }
    write_plugin(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    assert load_plugin(f"{location.format(tmp_path)}:Mine").code_hash == "f1dc73eb4446125f34ec26fd510a5700"


@pytest.mark.parametrize(
    ("name", "expected_location", "is_script"),
    [
        ("lab.networks:Mine", "lab.networks", False),
        ("mine.py:Mine", "{}/mine.py", True),
        ("code/lab.networks:Mine", "{}/code/lab.networks", True),
        ("a:b/mine.py:Mine", "{}/a:b/mine.py", True),
    ],
)
def test_reference_is_split_at_the_last_colon(name, expected_location, is_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference = PluginReference.parse(name)
    assert reference.text == name
    assert reference.absolute_text == f"{expected_location.format(tmp_path)}:Mine"
    assert bool(reference.script_path) == is_script


def test_built_in_names_are_not_references():
    assert parse_references(["prm", "mine.py", "microsoft/xclip-base-patch32", "hf_hub:timm/resnet50.a1_in1k"]) == []


@pytest.mark.parametrize("edited_file", ["mine.py", "helper.py", "words.txt"])
def test_pinned_script_is_not_loaded_after_an_edit_until_the_run_ends(edited_file, tmp_path):
    files = {
        "mine.py": "import helper\nDATA_FILES = ['words.txt']\nclass Mine: ...\n",
        "helper.py": "",
        "words.txt": "",
    }
    reference = PluginReference.parse(write_plugin(tmp_path, files))
    with detect_source_edits([reference]):
        original_hash = reference.load().code_hash
        (tmp_path / edited_file).write_text(f"{files[edited_file]}# edited")
        with pytest.raises(WorkError, match="edited during the run"):
            reference.load()
    assert reference.load().code_hash != original_hash


def test_error_in_a_run_is_reported_as_an_edit_only_after_one(tmp_path):
    references = parse_references([write_plugin(tmp_path, {"mine.py": "class Mine: ..."})])
    with pytest.raises(KeyError), detect_source_edits(references):
        raise KeyError
    with pytest.raises(WorkError, match="edited during the run"), detect_source_edits(references):
        (tmp_path / "mine.py").unlink()
        raise KeyError
