"""Temperature scaling on simulated logits, and its use by the training loop."""

import pytest
import torch

from phmr.models.layers import Network
from phmr.stages.settings import PRESETS, load_settings
from phmr.training.batches import Examples
from phmr.training.settings import TrainSettings
from phmr.training.trainer import compute_logits, fit_network, fit_temperature


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_confidence(logits, targets):
    return (logits / fit_temperature(logits, targets)).softmax(1).max(1).values.mean().item()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_calibrates(preset):
    settings = load_settings(preset)
    assert settings.train.calibrate
    assert all(train.calibrate for train in settings.train_by_input.values())


@pytest.mark.parametrize("temperature", [0.02, 1, 40])
@pytest.mark.parametrize("has_soft_targets", [False, True])
def test_the_true_temperature_is_recovered_with_missing_classes(temperature, has_soft_targets):
    logits = 1.5 * torch.randn(3000, 5)
    logits[::2, 3:] = -torch.inf
    targets = logits.softmax(1) if has_soft_targets else logits.softmax(1).multinomial(1)[:, 0]
    assert fit_temperature(temperature * logits, targets) == pytest.approx(temperature, rel=0.1)


@pytest.mark.parametrize("example_count", [1, 4, 12, 100])
def test_a_perfectly_separated_split_supports_no_more_than_the_rule_of_succession(example_count):
    targets = torch.randint(4, (example_count,))
    logits = 9 * torch.eye(4)[targets]
    limit = (example_count + 1) / (example_count + 4)
    assert max(0.25, limit - 0.4) < compute_confidence(logits, targets) <= limit + 0.005


@pytest.mark.parametrize("example_count", [8, 50, 400])
def test_a_model_at_chance_is_near_uniform_after_early_stopping(example_count):
    confidences = []
    for _ in range(10):
        targets = torch.randint(4, (example_count,))
        epochs = 20 * torch.randn(10, example_count, 4)
        best_epoch = (epochs.argmax(2) == targets).sum(1).argmax()
        confidences.append(compute_confidence(epochs[best_epoch], targets))
    assert sum(confidences) / len(confidences) < 0.28


def test_constant_logits_keep_a_temperature_of_one():
    assert fit_temperature(torch.ones(5, 4), torch.zeros(5, dtype=torch.long)) == 1


def test_default_training_calibrates_a_network_that_memorizes_noise(tmp_path):
    class LinearNetwork(Network):
        def __init__(self):
            super().__init__()
            self.fusion = torch.nn.ModuleDict({"score": torch.nn.Linear(8, 4)})

        def forward(self, batch):
            return 50 * self.fusion["score"](batch.evidence[0])

    train, dev = (
        Examples({}, torch.device("cpu"), torch.randint(4, (64,)), evidence=(torch.randn(64, 8),)) for _ in range(2)
    )
    network = LinearNetwork()
    fit_network(network, train, dev, TrainSettings(epochs=2), tmp_path)
    logits = compute_logits(network, dev)
    probabilities = network.compute_probabilities(logits)
    assert probabilities.max() < 0.3
    assert torch.equal(probabilities.argmax(1), logits.argmax(1))
