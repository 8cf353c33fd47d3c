"""A backbone with no weights, for a reasoner that reads frames and so needs only the windows' times."""

from torch import Tensor

from phmr.models.backbones.base import FRAMES, Backbone


class MeanColor(Backbone):
    """The mean RGB value, from 0 to 1, of each window's middle frame."""

    width = 3
    frames = (FRAMES // 2,)
    crop = True
    cpu_batch = 4

    def __init__(self) -> None:
        super().__init__(mean=(0, 0, 0), std=(1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode uint8 `pixels` (B, 1, H, W, 3) as features (B, 3)."""
        return self.scaled(pixels).mean((1, 2, 3))


def build(name: str, weights: str) -> Backbone:
    """Build the backbone. `name` and `weights` are unused."""
    return MeanColor()
