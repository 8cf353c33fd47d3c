"""The settings of the reasoner and the personality predictor."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from phmr.core.errors import InputError
from phmr.core.plugins import REFERENCE_FORMS, PluginReference, get_short_name, is_plugin, make_absolute
from phmr.core.settings import COMMA_SEPARATED, FrozenModel
from phmr.models.option_feature_specs import (
    LARGE_DATASET_FEATURES,
    SMALL_DATASET_FEATURES,
    Evidence,
    TextModelSetting,
    get_feature_specs,
)
from phmr.models.predictors import PREDICTORS
from phmr.models.reasoners import REASONERS
from phmr.models.spec import ModelSpec, Role

# The settings that affect the encoding of a network's input, by its input type (`ModelSpec.reads`) and its role.
_ENCODING_SETTINGS = {
    ("tokens", "reasoner"): ("max_tokens", "word_match"),
    ("tokens", "predictor"): ("max_tokens",),
    ("evidence", "reasoner"): ("max_tokens",),
    ("examples", "reasoner"): (),
    ("evidence", "predictor"): (),
    ("parts", "predictor"): (),
}
# The frozen text model that a predictor needs, by its input type.
_PREDICTOR_TEXT_MODELS: dict[str, TextModelSetting] = {"evidence": "text_encoder", "parts": "line_encoder"}


def validate_reasoner_name(name: str) -> str:
    """Check that `name` is a registered reasoner or a plugin reference, without importing the plugin."""
    return _validate_model_name(name, REASONERS)


def _validate_predictor_name(name: str) -> str:
    return _validate_model_name(name, PREDICTORS)


def _validate_model_name(name: str, registry: Mapping[str, ModelSpec]) -> str:
    if name not in registry and not is_plugin(name):
        raise ValueError(f"must be one of {', '.join(registry)}, or a class as {REFERENCE_FORMS}")
    return make_absolute(name)


def _validate_server_url(url: str | None) -> str | None:
    """Normalize `url`. Credentials in it are rejected, since it is stored in bundles and reports."""
    if not url:
        return None
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError("must be a URL such as http://localhost:8080/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("must have no credentials, query or fragment; the key is read from OPENAI_API_KEY")
    return url.rstrip("/")


def _load_plugin_spec(reference: PluginReference, role: Role) -> ModelSpec:
    """Import the custom class `reference`, check that it can fill `role`, and return the spec that it declares."""
    from phmr.models.layers import Predictor, Reasoner  # This imports torch.

    plugin = reference.load()
    model_class = plugin.model_class
    base_class = {"reasoner": Reasoner, "predictor": Predictor}[role]
    if not issubclass(model_class, base_class):
        raise InputError(f"a {role} must be a subclass of phmr.{base_class.__name__}", reference.text)
    input_types = [reads for reads, input_role in _ENCODING_SETTINGS if input_role == role and reads != "parts"]
    if model_class.reads not in input_types:
        expected = " or ".join(f'"{reads}"' for reads in input_types)
        raise InputError(f"`reads` must be {expected}, not {model_class.reads!r}", reference.text)
    label = model_class.label or model_class.__name__
    setting_names = () if hasattr(model_class, "Settings") else ModelSpec.setting_names
    return ModelSpec(reference.text, label, model_class.reads, setting_names, plugin=plugin)


class ModelSettings(FrozenModel):
    """The choice of reasoner and predictor, and their hyperparameters. The paper gives no widths or depths.

    `max_tokens` limits the length of each input stream, which keeps the lines nearest the masked span.
    `text_encoder`, `language_model`, `line_encoder`, `evidence` and `many_questions` apply to the networks that use
    frozen features. The `transformer` reasoner fine-tunes the last `trained_layers` of the encoder `transformer` on
    `context_tokens` of context, and `with_evidence` adds the scores of a linear model of `evidence`.
    The `llm` reasoner runs the model `llm` locally, or asks the server at `llm_url`: see docs/zero-shot.md.
    `own` holds the settings of each plugin class, by class name.
    """

    reasoner: Annotated[str, AfterValidator(validate_reasoner_name)] = "prm"
    predictor: Annotated[str, AfterValidator(_validate_predictor_name)] = "prm"
    width: int = Field(default=64, gt=0, le=4096)
    heads: int = Field(default=4, gt=0)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    word_match: bool = False
    vocabulary_size: int = Field(default=8000, gt=0)
    max_tokens: int = Field(default=512, ge=96)
    text_encoder: str = "sentence-transformers/all-mpnet-base-v2"
    language_model: str = "HuggingFaceTB/SmolLM2-360M"
    line_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    transformer: str = "cross-encoder/nli-deberta-v3-base"
    trained_layers: int = Field(default=6, ge=0)
    context_tokens: int = Field(default=128, ge=0)
    with_evidence: bool = False
    llm: str = "HuggingFaceTB/SmolLM2-1.7B"
    llm_url: Annotated[str | None, AfterValidator(_validate_server_url)] = None
    # A template's text, or "" for the default. Only `load_settings` accepts a path, so a bundle can't name a file.
    llm_prompt: str = ""
    llm_context_characters: int = Field(default=1000, gt=0)
    llm_frames: int | None = Field(default=None, ge=0)
    llm_orders: int = Field(default=0, ge=0)
    llm_reply_tokens: int = Field(default=16, ge=0)
    llm_concurrency: int = Field(default=8, gt=0, le=256)
    llm_timeout: float = Field(default=60, gt=0, le=86_400)
    many_questions: int = Field(default=5000, ge=0)
    evidence: Annotated[tuple[Evidence, ...], COMMA_SEPARATED] = Field(default=SMALL_DATASET_FEATURES, min_length=1)
    # Version 1 is the text encoding of bundle formats 1 to 3. A saved model keeps the version that it was trained with.
    encoding_version: Literal[1, 2] = 2
    own: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def uses_server(self) -> bool:
        """Whether the reasoner sends its questions to `llm_url`."""
        return self.reasoner == "llm" and self.llm_url is not None

    def get_spec(self, role: Role) -> ModelSpec:
        """Return the spec of the network in `role`. If that is a plugin, this imports it."""
        name = getattr(self, role)
        registry = REASONERS if role == "reasoner" else PREDICTORS
        reference = PluginReference.parse(name)
        return _load_plugin_spec(reference, role) if reference else registry[name]

    def adapt_to_question_count(self, count: int) -> Self:
        """Switch the default option features to the cheaper set if the question `count` exceeds `many_questions`."""
        if count > self.many_questions and self.evidence == SMALL_DATASET_FEATURES:
            return self.replace(evidence=LARGE_DATASET_FEATURES)
        return self

    def uses_frozen_features(self, role: Role) -> bool:
        """Return whether the network in `role` takes features from frozen pretrained models."""
        spec = self.get_spec(role)
        return spec.reads in ("evidence", "parts") or (self.with_evidence and "with_evidence" in spec.setting_names)

    def get_effective_settings(self, role: Role) -> dict[str, object]:
        """Return the settings that affect training in `role`, by dotted name. `get_text_models` returns the rest."""
        spec = self.get_spec(role)
        class_name = get_short_name(getattr(self, role))
        effective_settings: dict[str, object] = {f"model.{role}": class_name}
        for name in (*spec.setting_names, *_ENCODING_SETTINGS[spec.reads, role], "encoding_version"):
            effective_settings[f"model.{name}"] = getattr(self, name)
        if role == "reasoner" and self.uses_frozen_features(role):
            effective_settings["model.evidence"] = self.evidence
        if role == "reasoner" and self.uses_server:
            effective_settings["model.llm"] = self.llm
        if spec.plugin:
            for name, value in spec.plugin.parse_settings(self.own) or ():
                effective_settings[f"model.own.{class_name}.{name}"] = value
        return effective_settings

    def get_text_models(self, *roles: Role) -> dict[str, str]:
        """Return the pretrained text models that the networks in `roles` (default: both) need, by setting name."""
        roles = roles or get_args(Role)
        required_settings: set[str | None] = set()
        if "reasoner" in roles and self.uses_frozen_features("reasoner"):
            required_settings.update(spec.text_model for spec in get_feature_specs(self.evidence))
        if "predictor" in roles:
            required_settings.add(_PREDICTOR_TEXT_MODELS.get(self.get_spec("predictor").reads))
        setting_names = [str(name) for name in get_args(TextModelSetting) if name in required_settings]
        setting_names += filter(None, (self.get_spec(role).text_model for role in roles))
        return {name: getattr(self, name) for name in setting_names if not (name == "llm" and self.uses_server)}

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width must be a multiple of heads; got width={self.width} and heads={self.heads}")
        return self
