"""Batching of synthetic examples. The GPU test is skipped if there is no GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from phmr.core.devices import select_training_dtype
from phmr.corpus.modalities import MODALITIES
from phmr.models.inputs import Sizes
from phmr.models.layers import pool_lines
from phmr.models.settings import ModelSettings
from phmr.training.batches import Examples
from phmr.training.encoding import build_ragged
from phmr.training.settings import TrainSettings
from phmr.training.trainer import compute_logits, fit_network


def make_examples(example_count, device="cpu"):
    """Make random examples with a cast of two, and three options that share their first two tokens."""
    generator = np.random.default_rng(0)
    device = torch.device(device)

    def draw_tokens(token_count):
        return generator.integers(30, size=token_count).tolist()

    def draw_lines(max_lines, max_tokens):
        lengths = generator.integers(1, max_tokens + 1, generator.integers(max_lines + 1))
        return [(draw_tokens(length), 1, 0) for length in lengths]

    streams = {}
    for modality, limits in zip(MODALITIES, [(20, 12), (6, 1), (4, 9)]):
        streams[modality] = build_ragged([draw_lines(*limits) for _ in range(example_count)], device)
    options = [[([7, 8, *draw_tokens(generator.integers(1, 9))], 0, 0)] for _ in range(3 * example_count)]
    people = [[([index % 5, 9], 0, index % 2)] for index in range(2 * example_count)]
    video_table = torch.from_numpy(generator.normal(size=(30, 8))).half().to(device)
    return Examples(
        streams,
        device,
        targets=torch.from_numpy(generator.integers(3, size=example_count)),
        options=build_ragged(options, device, (-1, 3)),
        people=build_ragged(people, device, (-1, 2)),
        traits=torch.zeros(example_count, 2, 4),
        tables={"video": video_table},
    )


def build_network(device, reasoner="prm"):
    torch.manual_seed(0)
    settings = ModelSettings(width=16, reasoner=reasoner)
    return settings.get_spec("reasoner").build(settings, Sizes(30, MODALITIES, {"video": 8})).to(device)


def test_an_epoch_has_each_example_once_and_little_padding():
    examples = make_examples(300)
    torch.manual_seed(0)
    batches = list(examples.shuffle_batches(8))
    assert sorted(torch.cat(batches).tolist()) == list(range(300))
    assert sorted(map(len, batches)) == [4] + [8] * 37
    masks = [examples.get_batch(indices).streams["dialogue"].mask.flatten() for indices in batches]
    assert torch.cat(masks).float().mean() > 0.8


def test_merged_options_contain_each_option_and_deduplicate_their_common_prefix():
    batch = make_examples(20).get_batch(torch.arange(20))
    options = batch.options
    merged = batch.merged
    assert (merged.mask.sum(1) <= options.mask.sum((1, 2)) - 4).all()
    for row, option in np.ndindex(20, 3):
        is_in_option = (merged.line[row] >> option & 1).bool()
        tokens = merged.value[row, is_in_option][merged.position[row, is_in_option].argsort()]
        assert tokens.tolist() == options.value[row, option, options.mask[row, option]].tolist()


def test_casts_are_padded_to_the_largest_in_the_batch():
    person = [([1, 9], 0, 0)]
    people = build_ragged([person, [], [], person, person, person], torch.device("cpu"), (2, 3))
    examples = replace(make_examples(2), people=people, traits=torch.arange(24.0).view(2, 3, 4))
    first_cast = examples.get_batch(torch.tensor([0])).people
    both_casts = examples.get_batch(torch.tensor([0, 1])).people
    assert first_cast.mask.shape == (1, 1, 2)
    assert first_cast.traits.tolist() == [[[0, 1, 2, 3]]]
    assert both_casts.mask[..., 0].tolist() == [[True, False, False], [True, True, True]]


def test_each_line_is_max_pooled_over_its_steps():
    steps = make_examples(12).get_batch(torch.arange(12)).streams["behavior"]
    states = torch.randn(*steps.mask.shape, 5, generator=torch.Generator().manual_seed(0))
    pooled, is_valid = pool_lines(lambda states, mask: states, states, steps)
    assert not is_valid.any(1).all(), "some stream should be empty"
    for example, line in np.ndindex(is_valid.shape):
        line_states = states[example, steps.mask[example] & (steps.line[example] == line)]
        assert is_valid[example, line] == bool(len(line_states))
        assert torch.equal(pooled[example, line], line_states.amax(0) if len(line_states) else torch.zeros(5))


@pytest.mark.skipif(select_training_dtype(torch.device("cpu")) != torch.bfloat16, reason="needs a CPU with bfloat16")
@pytest.mark.parametrize("reasoner", ["prm", "tvqa", "fvta"])
def test_mixed_precision_gradients_are_close_to_float32(reasoner):
    examples = make_examples(16)
    network = build_network("cpu", reasoner).eval()

    def compute_gradient(dtype):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = network(examples.get_batch(torch.arange(16), dtype))
        loss = network.compute_loss(logits.float(), examples.targets)
        gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    assert network.mixes_precision
    assert torch.cosine_similarity(compute_gradient(torch.bfloat16), compute_gradient(torch.float32), dim=0) > 0.98


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_training_resumes_from_a_checkpoint_and_its_logits_match_the_cpu(tmp_path):
    def fail_after_second_epoch(epoch_count):
        if epoch_count == 2:
            raise InterruptedError

    examples = make_examples(100, "cuda")
    settings = TrainSettings(epochs=4, batch_size=8)
    uninterrupted = build_network("cuda")
    resumed = build_network("cuda")
    fit_network(uninterrupted, examples, examples, settings, tmp_path / "uninterrupted")
    with pytest.raises(InterruptedError):
        fit_network(build_network("cuda"), examples, examples, settings, tmp_path / "resumed", fail_after_second_epoch)
    fit_network(resumed, examples, examples, settings, tmp_path / "resumed")
    expected = compute_logits(uninterrupted, examples)
    torch.testing.assert_close(compute_logits(resumed, examples), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(compute_logits(uninterrupted.cpu(), make_examples(100)), expected, atol=1e-3, rtol=0)
