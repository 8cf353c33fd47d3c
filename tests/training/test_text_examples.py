"""The typed example, and the `transformer` reasoner that reads it."""

import random
from dataclasses import replace

import pytest
import torch
import transformers

from phmr.core.errors import InputError
from phmr.corpus.hiding import is_masked
from phmr.corpus.modalities import MODALITIES
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.features.runtime import Runtime, RuntimeSettings
from phmr.models.settings import ModelSettings
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.recipe import Part, Recipe
from phmr.training import trainer
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions
from phmr.training.settings import TrainSettings, View

CAST = [Character("Ann", "ENFP", aliases=("Annie",)), Character("Bo", "ISTJ")]
OPTIONS = ("Ann waves.", "Ann hugs Bo.", "Ann sits.")
ROW_COUNT = 12


@pytest.fixture
def settings(text_models):
    return ModelSettings(reasoner="transformer", transformer=text_models["text_encoder"], trained_layers=1)


def make_dataset(questions, dialogue=(), behaviors=(), **dataset_settings):
    clip = Clip("clip", "clip", "train", list(dialogue), list(behaviors))
    return Dataset(DatasetSettings(**dataset_settings), questions, CAST, {"clip": clip})


def encode_dataset(dataset, settings, video=None, **view_settings):
    """Return the examples of all questions, and a function that builds a network for them. Rows last one second."""
    recipe = Recipe(parts=(Part(key="k", label="k", width=4),))
    features = {} if video is None else {"video": FeatureSet(recipe, {"clip": ClipRows("s", ROW_COUNT, 1, 12, (0,))})}
    lexicon = Lexicon(fit_vocabulary(dataset, 300), CAST)
    encoder = Encoder(lexicon, settings, torch.device("cpu"), features, dict.fromkeys(features, video))
    runtime = Runtime(root=".", settings=RuntimeSettings(model=settings))
    view = View(modalities=MODALITIES, **view_settings)
    examples, _ = encode_questions(runtime, encoder, dataset, dataset.questions, view, {})

    def build_network():
        torch.manual_seed(0)
        network = settings.get_spec("reasoner").build(settings, encoder.get_sizes(MODALITIES, examples))
        torch.nn.init.normal_(network.fusion["score"].weight)
        return network

    return examples, build_network


def test_masked_content_and_the_gold_answer_never_reach_an_example_or_a_score(settings):
    rng = random.Random(0)
    network = None
    for _ in range(15):
        start = rng.randrange(2, 8)
        question = Question("q", "clip", start, start + rng.choice([0, 1, 2.5]), OPTIONS, 0, "Ann")
        forecast = rng.random() < 0.3
        masked_span = (question.start, 100 if forecast else question.end)
        spans = [(second, second + rng.choice([0, 0.5, 2])) for second in range(ROW_COUNT)]
        is_row_masked = torch.tensor([False] + [is_masked(row, row + 1, masked_span) for row in range(ROW_COUNT)])
        video = torch.randn(1 + ROW_COUNT, 4, generator=torch.Generator().manual_seed(0))
        logits = []
        for answer, secret in enumerate(["SECRET", "OTHER SECRET"]):
            lines = [Line(*span, secret if is_masked(*span, masked_span) else f"w{span[0]}", "Bo") for span in spans]
            dataset = make_dataset([replace(question, answer=answer)], lines, lines, forecast=forecast)
            examples, build_network = encode_dataset(dataset, settings, video + answer * is_row_masked[:, None])
            example = examples.build_example(0)
            assert example.lines
            assert "SECRET" not in repr(example)
            network = network or build_network()
            logits.append(trainer.compute_logits(network, examples))
        assert torch.equal(*logits)


def test_an_example_has_lines_in_time_order_and_only_the_traits_that_the_view_allows(settings):
    dialogue = [Line(0, 1, "Hi, Annie.", "Bo"), Line(8, 9, "Ask Zed.", "Zed Young")]
    dataset = make_dataset([Question("q", "clip", 4, 5, OPTIONS, 0, "Ann")], dialogue, [Line(2, 3, "Bo smiles.")])

    def build_example(**view_settings):
        return encode_dataset(dataset, settings, **view_settings)[0].build_example(0)

    example = build_example()
    assert [*map(str, example.before)] == ["Bo: Hi, Annie.", "(Bo smiles.)"]
    assert [line.offset for line in example.lines] == [-3, -1, 3]
    assert example.personality == "extraverted, intuitive, feeling, perceiving"
    assert build_example(personality="shuffled").traits == (0, 1, 1, 1)
    assert build_example(personality="none").traits is None
    assert not build_example(context="none").lines

    anonymized = build_example(anonymize=True)
    expected_lines = ["Person 2: Hi, Person 1.", "(Person 2 smiles.)", "Person 3: Ask Person 3."]
    assert (anonymized.person, [*map(str, anonymized.lines)]) == ("Person 1", expected_lines)
    assert (anonymized.options[1], anonymized.traits) == ("Person 1 hugs Person 2.", example.traits)


def make_questions(count):
    """Return questions of which every two share a context, and have one option in common."""
    return [
        Question(str(index), "clip", index // 2, index // 2 + 1, OPTIONS[index % 2 :][:2], index % 2, "Ann")
        for index in range(count)
    ]


@pytest.mark.parametrize("architecture", ["bert", "mpnet"])
def test_a_score_is_the_same_alone_and_in_a_batch_that_shares_its_context(settings, architecture, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.transformer)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(architecture, **sizes, initializer_range=0.3)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    dataset = make_dataset(make_questions(6), [Line(second, second + 1, f"w{second}") for second in range(6)])
    examples, build_network = encode_dataset(dataset, settings.replace(transformer=str(tmp_path)))
    network = build_network().eval()
    expected = torch.cat([network(examples.get_batch(torch.tensor([index]))) for index in range(6)])
    torch.testing.assert_close(trainer.compute_logits(network, examples), expected, atol=1e-4, rtol=0)
    assert len(expected.flatten().unique()) >= 9


def test_a_training_interrupted_within_an_epoch_resumes_to_the_same_weights(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    dataset = make_dataset(make_questions(12), [Line(second, second + 1, f"w{second}") for second in range(6)])
    examples, build_network = encode_dataset(dataset, settings.replace(dropout=0.3))
    train_settings = TrainSettings(epochs=2, batch_size=3, learning_rate=1e-2)
    uninterrupted = build_network()
    expected_state = trainer.fit_network(uninterrupted, examples, examples, train_settings, tmp_path / "a")
    progress = []

    def interrupt_part_way(epoch_count):
        progress.append(epoch_count)
        if epoch_count in (0.5, 1.25):
            raise InterruptedError

    for _ in range(2):
        with pytest.raises(InterruptedError):
            trainer.fit_network(build_network(), examples, examples, train_settings, tmp_path / "b", interrupt_part_way)
    resumed = build_network()
    state = trainer.fit_network(resumed, examples, examples, train_settings, tmp_path / "b", interrupt_part_way)
    assert progress == [step / 4 for step in range(1, 9)]
    assert state.history == expected_state.history
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)
    assert not any("embeddings" in name or "layer.0" in name for name in resumed.state_dict())


def test_a_generative_model_is_rejected_as_an_encoder(settings, text_models):
    dataset = make_dataset(make_questions(1))
    _, build_network = encode_dataset(dataset, settings.replace(transformer=text_models["language_model"]))
    with pytest.raises(InputError, match=r"not llama.*model\.reasoner=llm"):
        build_network()
