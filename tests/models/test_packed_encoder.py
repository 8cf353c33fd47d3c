import pytest
import torch
import transformers

from phmr.models.packed_encoder import Packing, encode_packed, is_packable

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 50}
ARCHITECTURES = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "camembert": {},
    "electra": {"embedding_size": 8},
    "modernbert": {"local_attention": 8, "pad_token_id": 0},
    "deberta-v2": {
        "relative_attention": True,
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 16,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
    },
}


@pytest.fixture(params=ARCHITECTURES)
def encoder(request):
    torch.manual_seed(0)
    options = SIZES | ARCHITECTURES[request.param] | {"initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(request.param, **options)
    assert is_packable(config)
    return transformers.AutoModel.from_config(config).eval().requires_grad_(False)


def encode(encoder, *sequences):
    """Encode `sequences` of segments of token ids, and return the states of every segment."""
    segments = [segment for sequence in sequences for segment in sequence]
    packing = Packing.from_lengths([[len(segment) for segment in sequence] for sequence in sequences], "cpu")
    states = encode_packed(encoder, encoder.get_input_embeddings()(torch.cat(segments)), packing)
    return states.split([len(segment) for segment in segments])


def test_a_packed_context_has_the_states_of_the_stock_model(encoder):
    context, other_context, option = torch.randint(3, 50, (55,)).split([40, 9, 6])
    expected = encoder(context[None]).last_hidden_state[0]
    torch.testing.assert_close(
        encode(encoder, [other_context, option], [context, option])[2], expected, atol=1e-4, rtol=0
    )


def test_an_option_depends_on_its_context_and_not_on_other_options(encoder):
    context, other_context, option, other_option = torch.randint(3, 50, (40,)).split([10, 10, 6, 14])
    expected = encode(encoder, [context, option])[1]
    torch.testing.assert_close(encode(encoder, [context, other_option, option])[2], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(encode(encoder, [other_context, option])[1], expected, atol=1e-4)
