"""Video backbones. To add one, write a module with a `build` function and register it in `FAMILIES`."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phmr.core.errors import InputError
from phmr.core.plugins import PluginReference

if TYPE_CHECKING:
    from phmr.models.backbones.base import Backbone

SIGLIP = "google/siglip2-base-patch16-224"
XCLIP = "microsoft/xclip-base-patch32"
MEAN_COLOR = "mean_color"
# The module of each backbone. Any other name is a timm model, which reads one frame per window.
FAMILIES = {
    "slowfast_r50": "slowfast",
    "slowfast_tiny": "slowfast",
    XCLIP: "xclip",
    SIGLIP: "siglip",
    MEAN_COLOR: "mean_color",
}
# The backbones with a joint video-text embedding space; see `SharedSpaceBackbone`.
IMAGE_TEXT_BACKBONES = (SIGLIP, XCLIP)


def build_backbone(name: str, weights: str, plugin_settings: Mapping[str, Mapping[str, Any]] | None = None) -> Backbone:
    """Build the backbone `name` as a frozen, unoptimized float32 network.

    `weights` is `pretrained`, `untrained` or a path. `plugin_settings` is the `video.own` setting.
    """
    from phmr.models.hub_cache import limit_hub_timeouts

    limit_hub_timeouts()  # A custom backbone may download its weights too.
    reference = PluginReference.parse(name)
    if not reference:
        module = importlib.import_module(f".{FAMILIES.get(name, 'timm_image')}", __name__)
        return module.build(name, weights).eval().requires_grad_(False)
    from phmr.models.backbones.base import Backbone, use_seed

    plugin = reference.load()
    if Backbone not in plugin.model_class.__mro__:
        raise InputError("a backbone must be a subclass of phmr.Backbone", name)
    with use_seed(0):
        settings = plugin.parse_settings(plugin_settings or {})
        backbone = plugin.build([Path(weights)], settings=settings, weights=weights)
    return backbone.eval().requires_grad_(False)
