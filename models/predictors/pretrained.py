"""A personality predictor on frozen sentence embeddings of one clip."""

from torch import Tensor, nn

from phmr.models.inputs import Batch, Sizes
from phmr.models.layers import Predictor, Standardizer
from phmr.models.settings import ModelSettings

# Dev losses are similar from 0.001 to 0.01.
_L2_COEFFICIENT = 3e-3


class PretrainedPredictor(Predictor):
    """Multinomial logistic regression from frozen sentence embeddings to personality types."""

    def __init__(self, *, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self.standard = Standardizer(widths=sizes.evidence, vector_norm=3)
        classifier = nn.Linear(sum(sizes.evidence), 2**sizes.traits)
        nn.init.zeros_(classifier.weight)
        self.fusion = nn.ModuleDict({"types": classifier})

    def adapt(self, batch: Batch) -> None:
        """Fit the standardizer to the features of `batch`."""
        self.standard.fit(batch.evidence)

    def compute_regularization(self) -> Tensor:
        """Return the L2 regularization term of the classifier's weights."""
        return _L2_COEFFICIENT * self.fusion["types"].get_parameter("weight").square().sum()

    def forward(self, batch: Batch) -> Tensor:
        """Return type logits (B, 2 ** A) from the blocks (B, 1, width) of `batch.evidence`, which need no mask."""
        return self.fusion["types"](self.standard(batch.evidence))[:, 0]
