import torch

from phmr.models.layers import masked_max
from phmr.models.reasoners.tvqa import _MaxPooledBiLstm


def test_unrolled_lstm_matches_pytorch_outputs_and_gradients():
    torch.manual_seed(0)
    lstm = _MaxPooledBiLstm(input_size=5 * 6, hidden_size=7).eval()
    mask = torch.arange(5) < torch.tensor([2, 5, 1, 5])[:, None]
    shared_inputs = torch.randn(4, 5, 18)
    option_inputs = torch.randn(4, 3, 5, 12)
    first, third, fifth = shared_inputs[:, None].expand(-1, 3, -1, -1).chunk(3, -1)
    second, fourth = option_inputs.chunk(2, -1)
    option_mask = mask[:, None].expand(-1, 3, -1)
    expected = masked_max(lstm(torch.cat([first, second, third, fourth, fifth], -1), option_mask), option_mask)
    actual = lstm.encode_and_pool(shared_inputs, option_inputs, mask)
    torch.testing.assert_close(actual, expected)
    actual_gradients = torch.autograd.grad(actual.square().sum(), list(lstm.parameters()))
    expected_gradients = torch.autograd.grad(expected.square().sum(), list(lstm.parameters()))
    torch.testing.assert_close(actual_gradients, expected_gradients)
