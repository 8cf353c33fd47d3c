"""The presets, and how a config file and overrides are merged into them."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from phmr.core.errors import InputError
from phmr.core.settings import read_toml
from phmr.core.text import read_text
from phmr.experiments.settings import Settings
from phmr.features.settings import VideoSettings
from phmr.models.backbones import SIGLIP
from phmr.models.settings import ModelSettings
from phmr.training.settings import TrainSettings

PathInput = str | PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]


def build_paper_preset() -> Settings:
    """Build the settings for the paper's model and backbones."""
    return Settings()


def build_best_preset() -> Settings:
    """Build the settings for a small calibrated head on frozen pretrained models."""
    video = VideoSettings(backbone_2d=SIGLIP, backbone_3d="none")
    train = TrainSettings(batch_size=64, fusion_learning_rate=3e-3, weight_decay=0, patience=20, calibrate=True)
    return Settings(video=video, model=ModelSettings(reasoner="pretrained", predictor="profile"), train=train)


def build_finetune_preset() -> Settings:
    """Build the settings for fine-tuning a pretrained encoder, with the `best` preset's backbone and predictor."""
    model = ModelSettings(reasoner="transformer", predictor="profile", dropout=0, with_evidence=True)
    train = TrainSettings(epochs=2, batch_size=24, learning_rate=6e-5)
    return Settings(video=build_best_preset().video, model=model, train=train)


def build_demo_preset() -> Settings:
    """Build the settings for small untrained backbones, with learning rates that suit a few hundred questions."""
    video = VideoSettings(
        backbone_2d="test_resnet.r160_in1k", backbone_3d="slowfast_tiny", weights_2d="untrained", weights_3d="untrained"
    )
    train = TrainSettings(epochs=20, patience=8, learning_rate=2e-3, fusion_learning_rate=3e-3)
    return Settings(video=video, model=ModelSettings(width=32), train=train)


PRESETS: dict[str, Callable[[], Settings]] = {
    "paper": build_paper_preset,
    "best": build_best_preset,
    "finetune": build_finetune_preset,
    "demo": build_demo_preset,
}
# The preset whose training settings suit each input type of a reasoner.
_INPUT_PRESETS = {"tokens": "paper", "evidence": "best", "examples": "finetune"}


def to_assignments(overrides: Overrides) -> list[str]:
    """Convert `overrides` to `key=value` strings, the form that flows accept. Values of None are dropped."""
    if isinstance(overrides, str):
        return [overrides]
    if not isinstance(overrides, Mapping):
        return list(overrides)
    assignments = []
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            assignments += [f"{key}.{assignment}" for assignment in to_assignments(value)]
        elif isinstance(value, list | tuple):
            assignments.append(f"{key}={json.dumps(value)}")
        elif value is not None:
            assignments.append(f"{key}={value}")
    return assignments


def load_settings(preset: str = "paper", config: PathInput | None = None, overrides: Overrides = ()) -> Settings:
    """Merge the TOML file `config` and then `overrides` into `preset`.

    `overrides` is a sequence of `key=value` strings, or a mapping whose keys may be dotted.
    """
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; expected one of {', '.join(PRESETS)}")
    changes: dict[str, Any] = {}
    if config:
        changes = read_toml(Path(config))
        # Validated separately, so that an error in the file is attributed to the file.
        _apply_changes(PRESETS[preset](), changes, Path(config))
    for key, value in map(_parse_assignment, to_assignments(overrides)):
        for name in reversed(key.split(".")):
            value = {name: value}
        changes = _merge_nested(changes, value)
    settings = _apply_changes(PRESETS[preset](), changes, "--set")
    _validate_plugin_settings(settings)
    settings = _load_prompt_template(settings)

    train_changes = changes.get("train", {}) | changes.get("other_train", {})
    train_by_input = {
        input_type: PRESETS[name]().train.model_dump() | train_changes for input_type, name in _INPUT_PRESETS.items()
    }
    return _apply_changes(settings, {"train_by_input": train_by_input}, "--set")


def _load_prompt_template(settings: Settings) -> Settings:
    """Validate `model.llm_prompt`. Unless it contains a Jinja expression it is a path, and is replaced by its text."""
    template = settings.model.llm_prompt
    if not template:
        return settings
    from phmr.models.llm.prompts import validate_template  # It imports Jinja.

    if "{{" not in template:
        path = template
        template = read_text(Path(path)) if os.path.isfile(path) else ""
        if "{{" not in template:
            raise InputError("model.llm_prompt must be a template with a {{ variable }}, or a file with one", path)
    model = settings.model.replace(llm_prompt=template)
    validate_template(model)
    return settings.replace(model=model)


def _validate_plugin_settings(settings: Settings) -> None:
    """Import each plugin and parse its settings, so that an error in either is raised before any work starts."""
    references = [reference for reference in settings.list_plugins() if reference.text not in settings.code]
    plugins = {reference.class_name: reference.load() for reference in references}
    for section, plugin_settings in (("model", settings.model.own), ("video", settings.video.own)):
        for class_name in plugin_settings:
            if class_name not in plugins:
                message = f"no setting names a class {class_name}. Custom classes: {', '.join(plugins) or 'none'}"
                raise InputError(f"{section}.own.{class_name}: {message}", "--set")
            plugins[class_name].parse_settings(plugin_settings)


def _apply_changes(settings: Settings, changes: Mapping[str, Any], origin: str | Path) -> Settings:
    """Merge `changes` into `settings` and validate the result. Errors are attributed to `origin`."""
    return Settings.from_user_input(_merge_nested(settings.model_dump(), changes), origin)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse `key=value`. Lists and quoted strings are parsed as TOML; validation converts other values later."""
    key, separator, text = (part.strip() for part in assignment.partition("="))
    if not separator:
        raise InputError(f"expected key=value, not {assignment!r}", "--set")
    if not text.startswith(("[", '"', "'")):
        return key, text
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        raise InputError(f"{key}: {text} is not a TOML value; write a list as a,b", "--set") from None


def _merge_nested(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` recursively into a copy of `base`."""
    merged = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = _merge_nested(base[key], value) if is_nested else value
    return merged
