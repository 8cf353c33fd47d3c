"""Opens a workspace directory with a preset, a config file and overrides."""

from pathlib import Path

from phmr.core.errors import InputError
from phmr.experiments.settings import Settings
from phmr.features.runtime import Runtime
from phmr.stages.settings import Overrides, PathInput, load_settings


class Workspace(Runtime):
    """The directory that holds the feature store, results, models and reports, with the full resolved settings."""

    settings: Settings  # pyright: ignore[reportIncompatibleVariableOverride]

    @classmethod
    def open(
        cls, root: PathInput, preset: str = "paper", config: PathInput | None = None, overrides: Overrides = ()
    ) -> Workspace:
        """Open the workspace at `root`. `overrides` take precedence over `config`, and `config` over `preset`."""
        if Path(root).is_file():
            raise InputError("the workspace must be a directory", Path(root))
        return cls(root=Path(root).absolute(), settings=load_settings(preset, config, overrides))
