"""Static resolution of a module's source file and its transitive imports. No module is executed."""

import ast
import functools
import importlib.util
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

# Maps a module name to its source file, or to None if the module is to be skipped.
type ModuleResolver = Callable[[str], Path | None]

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def is_installed(file: Path) -> bool:
    """Return whether `file` belongs to a library of any environment, such as a cluster's shared torch."""
    return file.is_relative_to(_STANDARD_LIBRARY) or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(file.parts)


def find_module_file(module: str, directory: Path | None = None) -> Path | None:
    """Find the `.py` file of `module` in `directory`, or on `sys.path` if `directory` is None."""
    root_name, *submodule_names = module.split(".")
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(root_name, [str(directory)]) if directory else importlib.util.find_spec(root_name)
        # Given a dotted name, `find_spec` would import the parent packages, which may import torch.
        for name in submodule_names:
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        if spec and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin)
    return None


def collect_imported_files(module: str, file: Path, resolve_module: ModuleResolver) -> dict[str, Path]:
    """Map `module`, and each transitive import that `resolve_module` resolves, to its source file."""
    files_by_module = {module: file}
    pending_modules = [module]
    while pending_modules:
        name = pending_modules.pop()
        source_file = files_by_module[name]
        package = name if source_file.name == "__init__.py" else name.rpartition(".")[0]
        for dependency in _find_dependencies(package, source_file.read_bytes()):
            if dependency in files_by_module:
                continue
            dependency_file = resolve_module(dependency)
            if dependency_file:
                files_by_module[dependency] = dependency_file
                pending_modules.append(dependency)
    return files_by_module


@functools.cache
def _find_dependencies(package: str, source: bytes) -> frozenset[str]:
    """Return `package`, the modules that `source` imports, and all their parent packages."""
    dependencies = set()
    for name in (package, *_iter_imports(package, source)):
        while name:
            dependencies.add(name)
            name = name.rpartition(".")[0]
    return frozenset(dependencies)


def _iter_imports(package: str, source: bytes) -> Iterator[str]:
    # A syntax error is reported with more context when the file is executed.
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in node.names)
