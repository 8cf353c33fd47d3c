"""Parsing, loading and hashing of plugins: custom classes referenced as `package.module:Name` or `file.py:Name`.

A plugin that is referenced by path is a script. `sys.modules` holds one module per name, so two directories that each
have a `layers.py` would share the first, and a notebook would miss an edit. Each version of a script is therefore
imported into a uniquely named package, and its imports of sibling modules are redirected there.
"""

import builtins
import functools
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from phmr.core.errors import InputError, WorkError
from phmr.core.hashing import hash_bytes, hash_values
from phmr.core.import_graph import collect_imported_files, find_module_file, is_installed
from phmr.core.plugin_data import DataFile, list_data_files, reject_undeclared_reads
from phmr.core.settings import validate_settings

REFERENCE_FORMS = "package.module:Name or file.py:Name"
_REFERENCE_PATTERN = re.compile(r"(.+):([A-Za-z_]\w*)")
_PACKAGE_PREFIX = "_phmr_plugin_"
# The modules in `phmr.models` that affect no result: the registries and the settings.
_UNHASHED_MODEL_MODULES = {
    f"phmr.models.{name}" for name in ("reasoners", "predictors", "backbones", "settings", "spec")
}

# A module on `sys.path` is imported once per process, so a later edit to its file must not change its hash.
read_source = functools.cache(Path.read_bytes)


@dataclass(frozen=True)
class PluginReference:
    """A parsed reference to a custom class.

    Attributes:
        text: The reference as it is written in the settings or in a bundle.
        location: The module name or the absolute path that precedes the last colon.
        class_name: The name that follows the last colon.
        script_path: `location` as a path, or None for a module on `sys.path`. A bundle's copy of a package has the
            path `directory/package.module`.
    """

    text: str
    location: str
    class_name: str
    script_path: Path | None

    @classmethod
    def parse(cls, name: str) -> PluginReference | None:
        """Parse the setting value `name`. Return None if it is no reference, as for a built-in model."""
        match = _REFERENCE_PATTERN.fullmatch(name)
        if not match:
            return None
        location, class_name = match.groups()
        if not location.endswith(".py") and os.sep not in location:
            return cls(name, location, class_name, script_path=None)
        script_path = Path(location).expanduser().absolute()
        return cls(name, str(script_path), class_name, script_path)

    @property
    def absolute_text(self) -> str:
        """The reference with an absolute path, which is valid in a worker with another working directory."""
        return f"{self.location}:{self.class_name}"

    def is_missing(self) -> bool:
        """Return whether the source file can't be found."""
        file = _find_script_file(self.script_path) if self.script_path else find_module_file(self.location)
        return file is None

    def load(self) -> Plugin:
        """Import the class. A script is executed again if it, or a sibling file that it uses, has changed.

        Raise `WorkError` instead if `detect_source_edits` has pinned another version of the script.
        """
        if not self.script_path:
            return _import_plugin(self.location, self.class_name, ())
        sources = _read_script(self.script_path)
        pinned_sources = _PINNED_SOURCES.get({}).get(self.script_path, sources)
        if sources != pinned_sources:
            raise _build_edited_error(self.script_path)
        if not sources:
            raise InputError("no such file", self.location)
        return _import_plugin(self.location, self.class_name, sources)


def parse_references(names: Iterable[str]) -> list[PluginReference]:
    """Parse the setting values `names`, skipping those of built-in models."""
    return [reference for reference in map(PluginReference.parse, names) if reference]


def is_plugin(name: str) -> bool:
    """Return whether the setting value `name` references a plugin, and not a built-in model."""
    return PluginReference.parse(name) is not None


def get_short_name(name: str) -> str:
    """Return the class name if the setting value `name` references a plugin, and otherwise `name`."""
    reference = PluginReference.parse(name)
    return reference.class_name if reference else name


def make_absolute(name: str) -> str:
    """Make the path in the setting value `name` absolute, if it references a script."""
    reference = PluginReference.parse(name)
    return reference.absolute_text if reference else name


@dataclass(frozen=True)
class PluginSource:
    """A snapshot of a module's source file, with the data files that it declares."""

    module: str
    file: Path
    content: bytes
    data_files: tuple[DataFile, ...]

    @classmethod
    def from_file(cls, module: str, file: Path, content: bytes) -> PluginSource:
        """Build a snapshot of `content`, hashing its data files in their current state."""
        return cls(module, file, content, list_data_files(file, content))

    def get_relative_path(self) -> PurePosixPath:
        """Return the file's path relative to its import root."""
        depth = self.module.count(".") + 1 + (self.file.name == "__init__.py")
        return PurePosixPath(*self.file.parts[-depth:])


@dataclass(frozen=True)
class Plugin:
    """A loaded custom class.

    Attributes:
        model_class: The class.
        code_hash: The hash of its name, `sources` and their data files.
        sources: The custom modules that define it.
        imported_model_files: The files in `phmr.models` that `sources` import.
    """

    model_class: Any
    code_hash: str
    sources: tuple[PluginSource, ...]
    imported_model_files: tuple[Path, ...]

    def read_files(self) -> dict[str, bytes]:
        """Return the content of each file to bundle, by relative path. Data files with absolute paths are excluded."""
        files = {str(source.get_relative_path()): source.content for source in self.sources}
        for source in self.sources:
            directory = source.get_relative_path().parent
            for data_file in source.data_files:
                if not data_file.name.is_absolute():
                    files[str(directory / data_file.name)] = data_file.file.read_bytes()
        return files

    def build(self, allowed_paths: Sequence[Path] = (), **arguments: Any) -> Any:
        """Instantiate the class with `arguments`. It may read `allowed_paths`, which the caller must hash."""
        with _restrict_reads(self.sources, allowed_paths):
            return self.model_class(**arguments)

    def parse_settings(self, values_by_class: Mapping[str, Mapping[str, Any]]) -> BaseModel | None:
        """Validate the class's entry in `values_by_class` against its `Settings`. Return None if it declares none."""
        class_name = self.model_class.__name__
        settings_class = getattr(self.model_class, "Settings", None)
        values = dict(values_by_class.get(class_name, {}))
        if settings_class is not None and not issubclass(settings_class, BaseModel):
            raise InputError(f"{class_name}.Settings must be a subclass of pydantic's BaseModel")
        unknown_keys = values.keys() - (settings_class.model_fields if settings_class else ())
        if unknown_keys:
            raise InputError(f"{class_name} has no setting called {min(unknown_keys)!r}")
        return settings_class and validate_settings(settings_class, values, class_name)


# The sources of each script, by path, as `detect_source_edits` read them.
_PINNED_SOURCES = ContextVar[Mapping[Path, tuple[PluginSource, ...]]]("pinned_plugin_sources")


@contextmanager
def detect_source_edits(references: Iterable[PluginReference]) -> Iterator[None]:
    """Pin the sources of the scripts in `references`, so that the block uses one version of each.

    After an edit, `PluginReference.load` raises `WorkError`. A worker process doesn't inherit the pins: it keys its
    result by the new code hash, and the block fails to find it. So any error after an edit is reported as that edit.
    """
    script_paths = [reference.script_path for reference in references if reference.script_path]
    pinned_sources = {path: _read_script(path) for path in script_paths}
    try:
        with _PINNED_SOURCES.set(pinned_sources):
            yield
    except Exception as error:
        for path, sources in pinned_sources.items():
            if _read_script(path) != sources:
                raise _build_edited_error(path) from error
        raise


def _build_edited_error(script_path: Path) -> WorkError:
    message = f"{script_path}, or a file that it uses, was edited during the run"
    return WorkError(f"{message}. Run this again. Completed results of other models are cached.")


def find_model_file(module: str) -> Path | None:
    """Find the file of `module` if it is in `phmr.models` and can affect a result."""
    if not module.startswith("phmr.models.") or module in _UNHASHED_MODEL_MODULES:
        return None
    return find_module_file(module)


def _find_script_file(script_path: Path) -> Path | None:
    """Find the file for `script_path`, which has the form `file.py` or `directory/package.module`."""
    if script_path.suffix == ".py":
        return script_path if script_path.is_file() else None
    return find_module_file(script_path.name, script_path.parent)


def _read_script(script_path: Path) -> tuple[PluginSource, ...]:
    """Read a script, followed by the sibling modules that it imports. Return () if `script_path` doesn't exist."""
    script_file = _find_script_file(script_path)
    if not script_file:
        return ()
    directory = script_path.parent

    def find_sibling_file(module: str) -> Path | None:
        root_name = module.partition(".")[0]
        # As in Python, an installed package takes precedence over a directory without `__init__.py`.
        is_library = root_name == "phmr" or (not find_module_file(root_name, directory) and find_module_file(root_name))
        return None if is_library else find_module_file(module, directory)

    script_module = script_path.stem.replace(".", "_") if script_path.suffix == ".py" else script_path.name
    files = collect_imported_files(script_module, script_file, find_sibling_file)
    script, *siblings = (PluginSource.from_file(module, file, file.read_bytes()) for module, file in files.items())
    return script, *sorted(siblings, key=lambda source: source.module)


@functools.cache
def _import_plugin(location: str, class_name: str, script_sources: tuple[PluginSource, ...]) -> Plugin:
    """Import `class_name` and hash its sources. `script_sources` is empty for a module on `sys.path`."""
    sources, model_files = _collect_sources(location, script_sources)
    try:
        with _restrict_reads(sources):
            module = _import_script(script_sources) if script_sources else importlib.import_module(location)
    except InputError:
        raise
    except Exception as error:  # Plugin code may raise anything.
        source_files = {source.file for source in sources}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in source_files]
        message = f"{type(error).__name__}: {_strip_package_prefix(str(error))}"
        if not frames:
            raise InputError(message, location) from error
        raise InputError(message, frames[-1].filename, frames[-1].lineno) from error
    plugin_class = getattr(module, class_name, None)
    if not isinstance(plugin_class, type):
        raise InputError(f"has no class called {class_name}", location)
    return Plugin(plugin_class, _compute_code_hash(class_name, sources), sources, model_files)


def _compute_code_hash(class_name: str, sources: Sequence[PluginSource]) -> str:
    """Hash a plugin's name, code and data. Bundles and cache keys store the result, so it must stay stable."""
    # An empty `__init__.py` affects no result.
    code_hashes = sorted(hash_bytes(source.content) for source in sources if source.content)
    data_hashes = sorted((str(data_file.name), data_file.content_hash) for data_file in _iter_data_files(sources))
    return hash_values(class_name, code_hashes, *data_hashes)


def _collect_sources(
    location: str, script_sources: tuple[PluginSource, ...]
) -> tuple[tuple[PluginSource, ...], tuple[Path, ...]]:
    """Return a plugin's transitive sources, and the files in `phmr.models` that they import."""
    entry_module = script_sources[0].module if script_sources else location
    entry_file = script_sources[0].file if script_sources else find_module_file(location)
    if not entry_file:
        raise InputError("no Python file on the import path is this module", location)
    siblings = {source.module: source for source in script_sources}
    plugin_root_names = {module.partition(".")[0] for module in siblings or [entry_module]}

    def resolve_module(module: str) -> Path | None:
        root_name = module.partition(".")[0]
        if module in siblings:
            return siblings[module].file
        if root_name in plugin_root_names:
            return None if script_sources else find_module_file(module)
        if root_name == "phmr":
            return find_model_file(module)
        file = find_module_file(module)
        return file if file and not is_installed(file) else None

    files = collect_imported_files(entry_module, entry_file, resolve_module)
    model_modules = [module for module in sorted(files) if find_model_file(module)]
    sources = []
    for module, file in files.items():
        if module not in model_modules:
            sources.append(siblings.get(module) or PluginSource.from_file(module, file, read_source(file)))
    return tuple(sources), tuple(files[module] for module in model_modules)


def _iter_data_files(sources: Sequence[PluginSource]) -> Iterator[DataFile]:
    for source in sources:
        yield from source.data_files


def _restrict_reads(sources: Sequence[PluginSource], extra_paths: Sequence[Path] = ()) -> AbstractContextManager[None]:
    declared_files = [data_file.file for data_file in _iter_data_files(sources)]
    return reject_undeclared_reads({source.file for source in sources}, [*declared_files, *extra_paths])


def _import_script(sources: Sequence[PluginSource]) -> ModuleType:
    """Import the script `sources[0]`, using only `sources` for its sibling modules."""
    package = _PrivatePackage(sources)
    # The finder is never removed, since a function may import a sibling later.
    sys.meta_path.insert(0, package)
    return importlib.import_module(f"{package.name}.{sources[0].module}")


def _strip_package_prefix(message: str) -> str:
    """Remove the generated package prefix from the module names in `message`."""
    return re.sub(rf"{_PACKAGE_PREFIX}\w+\.", "", message)


class _PrivatePackage(MetaPathFinder, Loader):
    """An import hook that serves `sources` under a package named after their hash."""

    def __init__(self, sources: Sequence[PluginSource]) -> None:
        version = hash_values([(source.file, hash_bytes(source.content), source.data_files) for source in sources])
        self.name = f"{_PACKAGE_PREFIX}{version}"
        self.sources = {f"{self.name}.{source.module}": source for source in sources}
        self.root_names = {source.module.partition(".")[0] for source in sources}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        source = self.sources.get(fullname)
        if source:
            return ModuleSpec(fullname, self, is_package=source.file.name == "__init__.py")
        is_namespace_package = any(name.startswith(f"{fullname}.") for name in self.sources)
        return ModuleSpec(fullname, self, is_package=True) if is_namespace_package else None

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources.get(module.__name__)
        if source:
            module_builtins = vars(builtins) | {"__import__": self._import_module}
            vars(module).update(__file__=str(source.file), __builtins__=module_builtins)
            exec(compile(source.content, source.file, "exec"), vars(module))

    def _import_module(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Implement `__import__`, redirecting absolute imports of sibling modules into this package."""
        root_name = name.partition(".")[0]
        if level or root_name not in self.root_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{root_name}"]
