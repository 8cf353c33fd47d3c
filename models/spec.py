"""Metadata of reasoners and predictors. Importing this module doesn't import torch."""

import functools
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from phmr.core.hashing import hash_bytes, hash_values
from phmr.core.import_graph import collect_imported_files, find_module_file
from phmr.core.plugins import Plugin, PluginReference, find_model_file, read_source

if TYPE_CHECKING:
    from phmr.models.inputs import Sizes

Role = Literal["reasoner", "predictor"]
# A model's input: token streams, option features from frozen pretrained models ("evidence"), an `Example` with plain
# text for each question ("examples"), or speaker documents ("parts"), which hold all of a person's lines and behaviors.
# A predictor that reads "parts" is not a torch module.
Reads = Literal["tokens", "evidence", "examples", "parts"]


class _NetworkSettings(Protocol):
    """The part of `ModelSettings` that this module reads. Importing that class would be an import cycle."""

    @property
    def own(self) -> Mapping[str, Mapping[str, Any]]: ...


@dataclass(frozen=True)
class ModelSpec:
    """A registry entry for a reasoner or a predictor.

    Attributes:
        network: The class, as `module:Name`.
        label: The model's name in tables.
        reads: The input encoding.
        setting_names: The fields of `ModelSettings` that the model uses.
        seconds: The approximate training time on one core, per example, stream and epoch.
        plugin: The loaded plugin, for a custom class.
        text_model: The field of `ModelSettings` that names the pretrained model inside the network, if it has one.
    """

    network: str
    label: str
    reads: Reads = "tokens"
    setting_names: tuple[str, ...] = ("width", "heads", "dropout")
    seconds: float = 0.005
    plugin: Plugin | None = None
    text_model: str | None = None

    def build(self, settings: _NetworkSettings, sizes: Sizes) -> Any:
        """Instantiate the network. A custom class that declares `Settings` receives those instead of `settings`."""
        if self.plugin:
            return self.plugin.build(settings=self.plugin.parse_settings(settings.own) or settings, sizes=sizes)
        return pkgutil.resolve_name(self.network)(settings=settings, sizes=sizes)

    def hash_code(self) -> str:
        """Hash this model's source files. Editing another model doesn't change the hash."""
        if self.plugin:
            return hash_values(self.plugin.code_hash, _hash_files(self.plugin.imported_model_files))
        return _hash_network_sources(self.network)


@functools.cache
def _hash_network_sources(network: str) -> str:
    """Hash the module of the built-in class `network`, and the files in `phmr.models` that it imports."""
    reference = PluginReference.parse(network)
    assert reference, network
    source_file = find_module_file(reference.location)
    assert source_file, network
    return _hash_files(collect_imported_files(reference.location, source_file, find_model_file).values())


def _hash_files(files: Iterable[Path]) -> str:
    return hash_values(sorted(hash_bytes(read_source(file)) for file in files))
