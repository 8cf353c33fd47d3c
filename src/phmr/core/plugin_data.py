"""The data files that a plugin reads, such as a word list. Like its code, they are part of its cache key.

A module declares them in `DATA_FILES`, which is parsed without executing the module. An audit hook rejects reads of
undeclared files.
"""

import ast
import functools
import os
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phmr.core.errors import InputError
from phmr.core.hashing import hash_files, list_files
from phmr.core.import_graph import is_installed

_DECLARATION_NAME = "DATA_FILES"
# Native code opens these formats without an audit event, so they are detected by their string literals.
_UNAUDITED_SUFFIXES = (".safetensors", ".h5", ".hdf5", ".parquet", ".feather", ".onnx")
_PHMR_DIRECTORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class DataFile:
    """A declared file and its hash. `name` is absolute, or relative to the module's directory."""

    name: Path
    file: Path
    content_hash: str


def list_data_files(module_file: Path, source: bytes) -> tuple[DataFile, ...]:
    """List and hash the files that `source` declares. A declared directory is expanded recursively."""
    data_files = []
    for name in _parse_declaration(module_file, source):
        path = module_file.parent / name
        if not path.exists():
            raise InputError(f"{_DECLARATION_NAME} has {str(name)!r}, and there is no {path}", module_file)
        for file in list_files(path):
            if "__pycache__" not in file.parts:
                data_files.append(DataFile(name / file.relative_to(path), file, hash_files([file])))
    declared_files = {data_file.file for data_file in data_files}
    for literal in _find_unaudited_literals(source):
        file = module_file.parent / literal
        if os.path.isfile(file) and file not in declared_files:
            raise _build_undeclared_file_error(file, module_file)
    return tuple(data_files)


@functools.cache
def _find_unaudited_literals(source: bytes) -> tuple[str, ...]:
    with suppress(SyntaxError):
        constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        return tuple(value for value in constants if isinstance(value, str) and value.endswith(_UNAUDITED_SUFFIXES))
    return ()


def _build_undeclared_file_error(file: Path, module_file: Path) -> InputError:
    name = file.relative_to(module_file.parent) if file.is_relative_to(module_file.parent) else file
    fix = f'Declare it at module level, as in {_DECLARATION_NAME} = ["{name}"], or put cache files under .cache/'
    return InputError(f"uses {name}, which is not part of the cache key. {fix}", module_file)


@functools.cache
def _parse_declaration(module_file: Path, source: bytes) -> tuple[Path, ...]:
    """Return the paths in the last module-level assignment to `DATA_FILES`."""
    # A syntax error is reported with more context when the file is executed.
    with suppress(SyntaxError):
        for node in reversed(ast.parse(source).body):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if name == _DECLARATION_NAME:
                        return _parse_paths(value, module_file, node.lineno)
    return ()


def _parse_paths(value: ast.expr | None, module_file: Path, line: int) -> tuple[Path, ...]:
    items = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
    names = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
    if len(names) < len(items):
        message = f'{_DECLARATION_NAME} must be a list of string literals, such as ["words.txt"]'
        raise InputError(message, module_file, line)
    paths = tuple(Path(name).expanduser() for name in names)
    # A bundle's copy of such a file would be outside the bundle's directory.
    if any(".." in path.parts or not path.parts for path in paths):
        message = f"{_DECLARATION_NAME} takes paths inside this file's directory, or absolute paths"
        raise InputError(message, module_file, line)
    return paths


@dataclass(frozen=True)
class _ReadPolicy:
    """The source files of a plugin, and the other paths that they may read."""

    source_files: Collection[Path]
    allowed_paths: Collection[Path]

    def is_undeclared(self, file: Path) -> bool:
        """Return whether `file` is under one of the plugin's directories, and in no cache key."""
        if file in self.source_files:
            return False
        if not any(file.is_relative_to(source_file.parent) for source_file in self.source_files):
            return False
        is_library_cache = ".cache" in file.parts or file.full_match(Path.home() / ".*/**")
        if is_library_cache or is_installed(file) or file.is_relative_to(_PHMR_DIRECTORY) or not os.path.isfile(file):
            return False
        return not any(file.resolve().is_relative_to(path.resolve()) for path in self.allowed_paths)

    def find_caller(self, cross_imports: bool) -> Path | None:
        """Find the innermost plugin file on the call stack. The search stops at an import, unless `cross_imports`."""
        for frame, _ in traceback.walk_stack(None):
            file_name = frame.f_code.co_filename
            if not cross_imports and file_name.startswith("<frozen importlib"):
                return None
            if Path(file_name) in self.source_files:
                return Path(file_name)
        return None


_ACTIVE_POLICY = ContextVar[_ReadPolicy | None]("read_policy", default=None)


@contextmanager
def reject_undeclared_reads(source_files: Collection[Path], allowed_paths: Collection[Path]) -> Iterator[None]:
    """Raise `InputError` if `source_files` read or execute a file in their directories outside `allowed_paths`."""
    _install_audit_hook()
    with _ACTIVE_POLICY.set(_ReadPolicy(source_files, allowed_paths)):
        yield


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Apply the active policy. `arguments` are (path, mode, flags) for `open`, and (code object,) for `exec`."""
    if event not in ("open", "exec"):
        return
    policy = _ACTIVE_POLICY.get()
    if not policy:
        return
    is_exec = event == "exec"
    if is_exec:
        path = getattr(arguments[0], "co_filename", "")
    else:
        path = arguments[0]
        if isinstance(path, int) or arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            return
    file = Path(os.path.abspath(os.fsdecode(path)))
    # `warnings` opens source files to quote them.
    if (is_exec or file.suffix != ".py") and policy.is_undeclared(file):
        # A library may read its data files while it is imported.
        caller = policy.find_caller(cross_imports=is_exec)
        if caller:
            raise _build_undeclared_file_error(file, caller)
