"""The cache of stage outputs, with one checksummed directory per key."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from phmr.core.settings import FrozenModel
from phmr.store.checksums import (
    CorruptDataError,
    has_manifest,
    is_valid_directory,
    require_valid_directory,
    write_checksummed_directory,
)
from phmr.store.ownership import CHECKPOINT_NAME_PATTERN, KEY_PATTERN, KEY_PREFIX_PATTERN, has_only_checkpoint_files

RESULT = "result.json"


class Ref(FrozenModel):
    """A reference to a stage's output, which tasks return. `cached` is True if the output already existed."""

    stage: str
    key: str
    cached: bool = False


@dataclass(frozen=True)
class ResultStore:
    """The stage outputs in the workspace `root`. Those of `forced` stages are recomputed even if they are cached."""

    root: Path
    forced: frozenset[str] = frozenset()

    def get_directory(self, ref: Ref) -> Path:
        """Return the output directory of `ref`."""
        return self.root / "results" / ref.stage / ref.key

    def has(self, ref: Ref, directory: Path | None = None) -> bool:
        """Return whether `ref` has a valid, unforced output. `directory` overrides its default location."""
        return ref.stage not in self.forced and is_valid_directory(directory or self.get_directory(ref))

    def get_checkpoint_directory(self, key: str) -> Path:
        """Return the checkpoint directory of the training job `key`."""
        return self.root / "checkpoints" / key

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Hold the inter-process lock `name` within the block. The OS releases it if the process dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "locks" / name):
            yield

    def ensure(self, ref: Ref, write_output: Callable[[Path], object], directory: Path | None = None) -> Ref:
        """Call `write_output` to fill the directory of `ref`, unless it is cached or another process fills it first."""
        directory = directory or self.get_directory(ref)
        with self.lock(ref.key):
            is_cached = self.has(ref, directory)
            if not is_cached:
                with write_checksummed_directory(directory) as staging_directory:
                    write_output(staging_directory)
            checkpoint_directory = self.get_checkpoint_directory(ref.key)
            if has_only_checkpoint_files(checkpoint_directory):
                shutil.rmtree(checkpoint_directory, ignore_errors=True)
        return ref.replace(cached=is_cached)

    def ensure_json(self, ref: Ref, serialize: Callable[[], bytes]) -> Ref:
        """Call `ensure` for an output that is one JSON document, which `serialize` returns."""
        return self.ensure(ref, lambda directory: (directory / RESULT).write_bytes(serialize()))

    def load_json(self, ref: Ref) -> bytes:
        """Read the JSON document that `ensure_json` stored for `ref`."""
        return (self.get_directory(ref) / RESULT).read_bytes()

    def find_corrupt_results(self) -> dict[Path, str]:
        """Map the directory of each corrupt result, checkpoint, report and model to its error message."""
        errors = {}
        for directory in self._find_checksummed_directories():
            try:
                require_valid_directory(directory)
            except CorruptDataError as error:
                if directory.exists():  # A running job removes its old checkpoints.
                    errors[directory] = str(error)
        return errors

    def _find_checksummed_directories(self) -> Iterator[Path]:
        for pattern in ("results/*/[!.]*", "reports/[!.]*", "models/[!.]*"):
            for directory in filter(Path.is_dir, self.root.glob(pattern)):
                if KEY_PREFIX_PATTERN.fullmatch(directory.name) or has_manifest(directory):
                    yield directory
        for training_directory in self.root.glob("checkpoints/*"):
            if KEY_PATTERN.fullmatch(training_directory.name):
                candidates = [*training_directory.glob("*"), *training_directory.glob("[!.]*/*")]
                yield from (path for path in candidates if CHECKPOINT_NAME_PATTERN.fullmatch(path.name))


class Counts(BaseModel):
    """The number of a stage's outputs that were computed, were cached, or failed."""

    computed: int = 0
    cached: int = 0
    failed: int = 0


def count_by_stage(refs: Iterable[Ref], failed: Iterable[Ref] = ()) -> dict[str, Counts]:
    """Count the computed and cached `refs`, and the `failed` ones, per stage."""
    counts_by_stage = defaultdict[str, Counts](Counts)
    for ref in refs:
        counts_by_stage[ref.stage].cached += ref.cached
        counts_by_stage[ref.stage].computed += not ref.cached
    for ref in failed:
        counts_by_stage[ref.stage].failed += 1
    return dict(counts_by_stage)
