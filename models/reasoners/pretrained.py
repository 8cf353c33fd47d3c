"""The reasoner of the `best` preset: a small, strongly regularized head on option features from frozen models.

B is the batch size, K the number of options, and F the total width of the option features.
"""

import torch
from torch import Tensor, nn

from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import Reasoner, Standardizer, masked_mean
from phmr.models.option_feature_specs import get_feature_specs
from phmr.models.settings import ModelSettings

# A few thousand questions cannot fit a thousand weights without strong L2 regularization.
_L2_STRENGTH = 0.03
# The rank of the bilinear term between the option features and a dense modality.
_DENSE_RANK = 8
# Scaling the bilinear terms down regularizes them more strongly than the linear term, which all questions share.
_BILINEAR_SCALE = 0.15
# In the large-dataset variant, the L2 strength is this numerator divided by the number of training questions.
_LARGE_DATASET_L2_NUMERATOR = 50
_LARGE_DATASET_BILINEAR_SCALE = 0.25


class PretrainedReasoner(Reasoner):
    """A linear model of the option features, plus bilinear terms between those features and the context.

    One bilinear term takes the target person's traits, and one takes each dense modality's mean visible row. An option
    feature with `changes_architecture` selects the large-dataset variant, which adds one for the target's identity.
    `standard`, `scenery`, `fusion` and the keys of `fusion` are safetensors keys of saved models.
    """

    character_tag_ids: Tensor

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.is_large_dataset_variant = any(spec.changes_architecture for spec in get_feature_specs(settings.evidence))
        self.l2_strength = _L2_STRENGTH
        self.bilinear_scale = _LARGE_DATASET_BILINEAR_SCALE if self.is_large_dataset_variant else _BILINEAR_SCALE
        self.register_buffer("character_tag_ids", torch.tensor(sizes.own_tags, dtype=torch.long), persistent=False)
        self.standard = Standardizer(widths=sizes.evidence, vector_norm=3.5)

        feature_width = sum(sizes.evidence)
        layers = {
            "score": nn.Linear(feature_width, 1, bias=False),
            "letters": nn.Linear(feature_width, sizes.traits, bias=False),
        }
        if self.is_large_dataset_variant and sizes.own_tags:
            layers["people"] = nn.Linear(feature_width, len(sizes.own_tags), bias=False)
        self.scenery = nn.ModuleDict()
        for modality, row_width in sizes.dense.items():
            layers[modality] = nn.Linear(feature_width, _DENSE_RANK, bias=False)
            self.scenery[modality] = nn.Linear(row_width, _DENSE_RANK, bias=False)
        for layer in layers.values():
            nn.init.zeros_(layer.weight)
        self.fusion = nn.ModuleDict(layers)
        self.anchor_regularization()

    def _center_features(self, batch: Batch) -> list[Tensor]:
        """Subtract each question's mean over its valid options, since only differences between options affect ranks."""
        assert batch.options
        is_valid = batch.options.mask.any(-1)
        return [(block - masked_mean(block, is_valid)[:, None]) * is_valid[..., None] for block in batch.evidence]

    def adapt(self, batch: Batch) -> None:
        """Fit the standardizer and set the L2 strength from `batch`, which holds the whole training split."""
        self.standard.fit(self._center_features(batch))
        if self.is_large_dataset_variant:
            self.l2_strength = _LARGE_DATASET_L2_NUMERATOR / len(batch.evidence[0])

    def compute_regularization(self) -> Tensor:
        """Return the L2 penalty on the distance between the weights of `fusion` and their anchor."""
        squared_distances = [
            (weight - anchor.to(weight.device)).square().sum()
            for weight, anchor in zip(self.fusion.parameters(), self.anchor_weights)
        ]
        return self.l2_strength * torch.stack(squared_distances).sum()

    def anchor_regularization(self) -> None:
        """Make the current weights the center of the L2 penalty."""
        self.anchor_weights = [weight.detach().clone() for weight in self.fusion.parameters()]

    def compute_selection_metric(self, logits: Tensor, targets: Tensor) -> float:
        """Return the negative loss, which has less variance than accuracy on a few hundred questions."""
        return -self.compute_loss(logits, targets).item()

    def score(self, batch: Batch) -> Tensor:
        """Return scores (B, K) from `batch.evidence`, whose blocks concatenate to (B, K, F)."""
        features = self.standard(self._center_features(batch))
        scores = self.fusion["score"](features)[..., 0]

        def compute_bilinear_term(layer_name: str, context: Tensor) -> Tensor:
            return self.bilinear_scale * (self.fusion[layer_name](features) * context).sum(-1)

        people = batch.people
        if people:
            target_traits = (people.traits * people.mark[..., :1]).sum(1, keepdim=True)
            scores = scores + compute_bilinear_term("letters", target_traits)
            if "people" in self.fusion:
                target_tag_id = (people.value * people.mark * people.mask)[..., :1].sum(1, keepdim=True)
                scores = scores + compute_bilinear_term("people", target_tag_id == self.character_tag_ids)
        for modality, rows in batch.dense.items():
            mean_row = masked_mean(rows.float(), batch.streams[modality].mask)
            context = self.scenery[modality](mean_row).tanh()
            scores = scores + compute_bilinear_term(modality, context[:, None])
        return scores
