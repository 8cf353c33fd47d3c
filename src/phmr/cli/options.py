"""The options that every command takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

if TYPE_CHECKING:
    from phmr.stages.workspace import Workspace


@Parameter(name="*", group="Common options")
@dataclass(frozen=True)
class CommonOptions:
    """The options that every command takes."""

    workspace: Path = Path(".phmr")
    """Directory of the feature store, models and reports."""
    preset: str = "paper"
    """Base settings: paper, best, finetune or demo."""
    config: Path | None = None
    """TOML file of settings."""
    overrides: Annotated[list[str], Parameter(name="--set", json_list=False, show_default=False)] = field(
        default_factory=list
    )
    """Override a setting, as key=value. May be repeated."""
    json: bool = False
    """Print the result as one JSON object."""

    def open_workspace(self) -> Workspace:
        """Open the workspace with the settings from `preset`, `config` and `overrides`."""
        from phmr.stages.workspace import Workspace

        return Workspace.open(self.workspace, self.preset, self.config, self.overrides)

    def to_flow_arguments(self, *extra_overrides: str) -> dict[str, Any]:
        """Convert these options to a flow's keyword arguments. `extra_overrides` take precedence over `--set`."""
        overrides = [*self.overrides, *extra_overrides]
        return {"workspace": self.workspace, "preset": self.preset, "config": self.config, "overrides": overrides}


DEFAULTS = CommonOptions()
