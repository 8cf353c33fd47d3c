"""Experimental conditions for reasoners and personality predictors, and the hypotheses that compare them."""

from dataclasses import dataclass, replace
from typing import Any

from phmr.corpus.modalities import Modalities, format_modalities
from phmr.training.settings import View

_PERSONALITY_LABELS = {
    "predicted": "predicted types",
    "shuffled": "shuffled types",
    "tags": "name tags with no types",
    "none": "no personality",
}
_CONTEXT_LABELS = {
    "other": "context from another clip",
    "past": "past only",
    "future": "future only",
    "others": "without the person's own lines",
}


@dataclass(frozen=True)
class Condition:
    """A reasoner with a `view` of its inputs. `reasoner` is the setting's value, and `model` its label in tables."""

    reasoner: str
    model: str
    view: View

    def with_view(self, **changes: Any) -> Condition:
        """Return a copy with `changes` applied to `view`."""
        return replace(self, view=self.view.replace(**changes))

    def __str__(self) -> str:
        view = self.view
        if view.context == "none":
            return f"{self.model}, options only"
        margin = f"{view.margin:g} s margin" if view.margin else None
        labels = (
            format_modalities(view.modalities),
            _PERSONALITY_LABELS.get(view.personality),
            _CONTEXT_LABELS.get(view.context),
            margin,
            "anonymized" if view.anonymize else None,
        )
        return ", ".join(filter(None, (self.model, *labels)))


@dataclass(frozen=True)
class PredictorCondition:
    """A personality predictor's input `modalities`. With `unseen`, it is tested on held-out characters."""

    modalities: Modalities
    unseen: bool = False

    def __str__(self) -> str:
        return format_modalities(self.modalities) + (", unseen characters" if self.unseen else "")


@dataclass(frozen=True)
class Hypothesis:
    """The hypothesis that `condition` outperforms the control `without`: a condition, or a baseline rule's name.

    If `question` is set, the report's summary shows it with the verdict.
    """

    text: str
    condition: Condition
    without: Condition | str
    question: str | None = None
