import numpy as np

from phmr.corpus.traits import MBTI
from phmr.evaluation.pooling import pool_type_probabilities

CAST = ["ESFP", "ESTJ", "ENFP", "ESFP", "ENTP", "ISTJ"]
PRIOR = np.array([CAST.count(mbti) / len(CAST) for mbti in MBTI.types])


def pool_traits(*arguments):
    return MBTI.to_expected_traits(pool_type_probabilities(*arguments))


def create_confident_prediction(mbti):
    return np.array([0.985 if other == mbti else 0.001 for other in MBTI.types])


def test_a_confident_prediction_on_one_word_stays_near_the_prior():
    traits = pool_traits(create_confident_prediction("ISTJ")[None], [1], np.full(16, 1 / 16), PRIOR)
    assert np.abs(traits - MBTI.to_expected_traits(PRIOR)).max() < 0.03


def test_many_lines_overcome_the_prior():
    traits = pool_traits(np.tile(create_confident_prediction("ISTJ"), (50, 1)), [40] * 50, PRIOR + 0.001, PRIOR)
    assert MBTI.to_type(traits.tolist()) == "ISTJ"
    assert traits[0] < 0.05


def test_noise_does_not_produce_a_type_absent_from_training():
    generator = np.random.default_rng(0)
    training_mean = 0.9 * PRIOR + 0.1 / 16
    for _ in range(20):
        # The cast's types vary widely between chunks, and all other types have a small constant probability.
        probabilities = 0.9 * generator.dirichlet(PRIOR + 1e-9, 200) + 0.1 / 16
        assert not MBTI.to_type(pool_traits(probabilities, [30] * 200, training_mean, PRIOR).tolist()).startswith("IN")
