"""The model registry: saved bundles, and the history of promotions and rollbacks."""

import datetime
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from phmr.core.errors import InputError
from phmr.core.filesystem import write_atomically
from phmr.core.settings import FrozenModel
from phmr.store.checksums import MANIFEST, add_checksum, require_valid_directory, verify_checksum
from phmr.store.ownership import KEY_PREFIX_PATTERN
from phmr.store.results import ResultStore


class Decision(FrozenModel):
    """One entry in the history. `difference` is challenger minus champion, with its 95% confidence interval.

    `basis` hashes the inputs of a retraining's decision, so that it is not recorded twice.
    """

    action: Literal["promote", "reject", "rollback"]
    model: str
    reason: str
    difference: tuple[float, float, float] | None = None
    basis: str | None = None
    time: str = ""


_HISTORY_ADAPTER = TypeAdapter(list[Decision])


@dataclass(frozen=True)
class Registry:
    """A workspace's saved models.

    The history is one atomically replaced file, from which the champions are derived.
    """

    results: ResultStore

    @property
    def root(self) -> Path:
        """The directory that contains the bundles."""
        return self.results.root / "models"

    def list_model_names(self) -> list[str]:
        """List the names of the saved models, oldest first."""
        manifests = sorted(self.root.glob(f"[!.]*/{MANIFEST}"), key=lambda path: path.stat().st_mtime_ns)
        return [path.parent.name for path in manifests]

    def load_history(self) -> list[Decision]:
        """Load all decisions, oldest first."""
        path = self.root / "history.json"
        return _HISTORY_ADAPTER.validate_json(verify_checksum(path.read_bytes(), path)) if path.exists() else []

    def list_champions(self) -> list[str]:
        """List the promoted models that were not rolled back, oldest first. A dataset's last one is its champion."""
        champions: list[str] = []
        for decision in self.load_history():
            if decision.action == "promote":
                champions.append(decision.model)
            elif decision.action == "rollback":
                last_index = max(index for index, model in enumerate(champions) if model == decision.model)
                del champions[last_index]
        return champions

    def get_newest_champion(self) -> str | None:
        """Return the most recently promoted champion of any dataset, or None."""
        return next(reversed(self.list_champions()), None)

    def mark_latest(self, ref: str) -> None:
        """Record `ref` as the model of the latest run."""
        path = self.root / "latest"
        # A workspace may share its directory with a user's file `models/latest`.
        if self.get_latest() or not os.path.lexists(path):
            write_atomically(path, ref.encode())

    def get_latest(self) -> str | None:
        """Return the name of the latest run's model, or None."""
        path = self.root / "latest"
        if path.is_symlink() or not path.is_file():
            return None
        with path.open(errors="replace") as file:
            name = file.read(64)
        return name if KEY_PREFIX_PATTERN.fullmatch(name) else None

    def find(self, ref: str | None) -> Path:
        """Return the verified directory of the bundle `ref`, which is a name prefix or a path."""
        if not ref:
            raise InputError("no model yet; train one with `phmr run`, or give --model", self.root)
        matches = [self.root / name for name in self.list_model_names() if name.startswith(ref)]
        if not matches and (Path(ref) / MANIFEST).exists():
            matches = [Path(ref)]
        if not matches and Path(ref).parent != Path():
            raise InputError("is not a model's directory; give its full path, as in WORKSPACE/models/NAME", ref)
        if len(matches) != 1:
            raise InputError(f"{len(matches) or 'no'} models match {ref!r}; see `phmr models list`", self.root)
        return require_valid_directory(matches[0])

    def record(self, decision: Decision) -> None:
        """Append `decision` to the history. The caller must hold `self.results.lock("registry")`."""
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        history = [*self.load_history(), decision.replace(time=now)]
        write_atomically(self.root / "history.json", add_checksum(_HISTORY_ADAPTER.dump_json(history)))
