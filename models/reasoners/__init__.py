"""Networks that score a question's options. To add one, subclass `Reasoner` and register it in `REASONERS`."""

from phmr.models.spec import ModelSpec

REASONERS = {
    "prm": ModelSpec(f"{__name__}.prm:Prm", "PRM", seconds=0.001),
    "tvqa": ModelSpec(f"{__name__}.tvqa:TvqaAdapt", "TVQA-adapt", setting_names=("width", "dropout"), seconds=0.008),
    "fvta": ModelSpec(f"{__name__}.fvta:FvtaAdapt", "FVTA-adapt", setting_names=("width", "dropout"), seconds=0.002),
    "pretrained": ModelSpec(
        f"{__name__}.pretrained:PretrainedReasoner", "Pretrained", "evidence", setting_names=(), seconds=0.0002
    ),
    "transformer": ModelSpec(
        f"{__name__}.transformer:TransformerReasoner",
        "Transformer",
        "examples",
        setting_names=("dropout", "trained_layers", "context_tokens", "with_evidence"),
        seconds=0.3,
        text_model="transformer",
    ),
    "llm": ModelSpec(
        f"{__name__}.llm:LlmReasoner",
        "LLM",
        "examples",
        setting_names=(
            "llm_url",
            "llm_prompt",
            "llm_context_characters",
            "llm_frames",
            "llm_orders",
            "llm_reply_tokens",
        ),
        seconds=0.01,
        text_model="llm",
    ),
}
