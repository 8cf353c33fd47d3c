"""`phmr models check`: tests a reasoner, predictor or backbone against its contract."""

import tempfile

from phmr.core.errors import InputError
from phmr.core.plugins import PluginReference
from phmr.evaluation.contract import ModelCheck, check_backbone, check_network
from phmr.models.backbones import build_backbone
from phmr.models.backbones.base import Backbone
from phmr.models.layers import Predictor, Reasoner
from phmr.stages.settings import Overrides, PathInput, to_assignments
from phmr.stages.workspace import Workspace


def check_model(
    model: str, *, preset: str = "paper", config: PathInput | None = None, overrides: Overrides = ()
) -> ModelCheck:
    """Check `model`: a custom reasoner, predictor or backbone as `file.py:Name`, or a registered reasoner's name."""
    if not isinstance(model, str):
        raise InputError('`model` must be a string, as in check_model("mine.py:Name"): phmr loads it from its file')
    reference = PluginReference.parse(model)
    model_class = reference.load().model_class if reference else Reasoner
    is_backbone = issubclass(model_class, Backbone)
    role = "predictor" if issubclass(model_class, Predictor) else "reasoner"
    setting_name = "video.backbone_2d" if is_backbone else f"model.{role}"
    assignments = [*to_assignments(overrides), f"{setting_name}={model}"]
    # The workspace is temporary, since the text features of the synthetic inputs are not worth caching.
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace.open(temporary_directory, preset, config, assignments)
        if not is_backbone:
            return check_network(workspace.replace(settings=workspace.settings.replace(store=None)), role)
    video = workspace.settings.video
    return check_backbone(build_backbone(model, video.weights_2d, video.own), model)
