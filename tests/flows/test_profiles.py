"""The `best` preset on synthetic films in which word choice reveals each character's MBTI type."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import phmr as library
from phmr.corpus.formats.dataset_writer import write_tables
from phmr.corpus.speaker_documents import build_speaker_documents, remove_masked_lines
from phmr.corpus.traits import MBTI
from phmr.features.text.line_table import get_line_table
from phmr.stages.importing import import_show
from phmr.stages.workspace import Workspace
from phmr.training.profiles import fit_profiles, predict_profile_traits

from fixtures import make_set_options, run_cli

FILLER_WORDS = ["".join(letters) for letters in itertools.product("bdgkmtp", "aiou", "lnr", "eo")]
CHARACTER_NAMES = ["Mara", "Otto", "Vera", "Ivo"]


def make_script(types_by_name, generator):
    """Generate 80 utterances. Each starts with a marker word that repeats one letter of its speaker's type."""
    names = list(types_by_name)
    lines = []
    for turn in range(80):
        speaker = names[turn % 4]
        marker_word = generator.choice(types_by_name[speaker]).lower() * generator.randint(4, 6)
        words = [marker_word, *generator.sample(FILLER_WORDS, generator.choice([1, 3]))]
        if turn % 7 == 0:
            words.append(names[turn % 3])
        if turn % 4 == 0:
            lines.append("[Scene: A room]")
        lines.append(f"{speaker}: {' '.join(words)}.")
    return "\n".join(lines)


def make_films(output_directory, film_count, names=CHARACTER_NAMES, has_labels=True):
    """Import `film_count` generated scripts, and return the dataset directory."""
    script_directory = output_directory / "scripts"
    script_directory.mkdir(parents=True)
    cast_rows = []
    for index in range(film_count):
        generator = random.Random(f"{film_count} {index}")
        film = f"film{index:02}"
        types_by_name = {name: generator.choice(MBTI.types) for name in names}
        cast_rows += [f"{film},{name},{mbti if has_labels else ''}\n" for name, mbti in types_by_name.items()]
        (script_directory / f"{film}.txt").write_text(make_script(types_by_name, generator))
    cast_path = output_directory / "cast.csv"
    cast_path.write_text("show,name,mbti\n" + "".join(cast_rows))
    import_show(None, cast_path, output_directory / "films", scripts=script_directory, ask="lines")
    return output_directory / "films"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "workspace"


@pytest.fixture(scope="module")
def cli_options(workspace, text_models):
    overrides = [f"model.line_encoder={text_models['text_encoder']}", "model.many_questions=0", "train.epochs=6"]
    return ["--workspace", workspace, "--preset", "best", "--json", *make_set_options(*overrides)]


@pytest.fixture(scope="module")
def training_films(tmp_path_factory):
    return make_films(tmp_path_factory.mktemp("films"), 40)


@pytest.fixture(scope="module")
def unseen_films(tmp_path_factory):
    return make_films(tmp_path_factory.mktemp("unseen-films"), 3)


@pytest.fixture(scope="module")
def summary(server, training_films, cli_options):
    return run_cli("run", training_films, *cli_options).json


def test_unseen_characters_types_are_predicted_and_both_gold_and_predicted_types_help(summary):
    assert summary["met_strangers"]
    assert summary["personality"]["hamming_loss"] < 0.1 < 0.35 < summary["personality"]["majority_loss"]
    verdicts = {verdict["claim"]: verdict for verdict in summary["verdicts"]}
    for claim in ("Personality, against none", "Predicted types, against none"):
        # Only types carry signal in these films, so the control is at chance.
        assert verdicts[claim]["verdict"] == "control didn't learn"
        assert verdicts[claim]["low"] > 0


def test_predictions_for_an_unseen_cast_are_independent_of_character_names(
    summary, unseen_films, cli_options, tmp_path
):
    def list_probabilities(prediction):
        return sorted(list(speaker["probabilities"].items()) for speaker in prediction["speakers"])

    renamed_films = make_films(tmp_path, 3, ["Zed", "Abe", "Kit", "Lu"])
    prediction = run_cli("personality", unseen_films, "--model", summary["model"], *cli_options).json
    renamed_prediction = run_cli("personality", renamed_films, "--model", summary["model"], *cli_options).json
    assert "never saw" in prediction["caution"]
    assert np.mean([speaker["type"] == speaker["given"] for speaker in prediction["speakers"]]) > 0.6
    assert list_probabilities(prediction) == list_probabilities(renamed_prediction)
    cited_lines = [line for speaker in prediction["speakers"] for line in speaker["lines"]]
    assert np.mean([line["letter"].lower() * 4 in line["text"] for line in cited_lines]) > 0.9


def test_predictions_are_independent_of_subtitle_segmentation(summary, unseen_films, cli_options, tmp_path):
    dataset = library.load_dataset(unseen_films)

    def predict_speakers(output_directory, split_text):
        clips = {name: replace(clip, has_nominal_times=False) for name, clip in dataset.clips.items()}
        for clip in clips.values():
            clip.dialogue = [replace(line, text=text) for line in clip.dialogue for text in split_text(line.text)]
        output_directory.mkdir()
        write_tables(replace(dataset, clips=clips, questions=[]), output_directory)
        return run_cli("personality", output_directory, "--model", summary["model"], *cli_options).json["speakers"]

    expected_speakers = predict_speakers(tmp_path / "unsplit", lambda text: [text])
    assert predict_speakers(tmp_path / "split", lambda text: text.split(" ", 1)) == expected_speakers


def test_missing_labels_are_imputed_and_saved_with_the_model(summary, cli_options, workspace, tmp_path):
    unlabelled_films = make_films(tmp_path, 15, has_labels=False)
    result = run_cli("run", unlabelled_films, *cli_options, f"--set=types_from={summary['model']}")
    assert "personality" not in result.get_computed_counts()
    assert any("types of 60 characters were predicted" in note for note in result.json["notes"])
    scores = library.load_model(result.json["model"], workspace=workspace).predict(unlabelled_films)
    test_questions = library.load_dataset(unlabelled_films).labelled("test")
    accuracy = np.mean([np.argmax(scores[question.id]) == question.answer for question in test_questions])
    assert accuracy == pytest.approx(result.json["accuracy"]["test"])


@pytest.mark.parametrize("forecast", [False, True])
def test_predicted_types_are_independent_of_masked_lines(summary, unseen_films, workspace, tmp_path, forecast):
    dataset = library.load_dataset(unseen_films, overrides={"forecast": forecast})
    question = next(question for question in dataset.questions if question.start > 0)
    clip = dataset.clips[question.clip]
    model = library.load_model(summary["model"], workspace=workspace)

    def predict_with_edited_lines(output_directory, should_edit):
        lines = [replace(line, text="eeee ssss tttt jjjj") if should_edit(line) else line for line in clip.dialogue]
        clips = dataset.clips | {clip.name: replace(clip, dialogue=lines)}
        output_directory.mkdir()
        write_tables(replace(dataset, clips=clips), output_directory)
        return model.predict(output_directory, "predicted")[question.id]

    def is_masked(line):
        return line.start == question.start or (forecast and line.start > question.start)

    original_scores = predict_with_edited_lines(tmp_path / "original", lambda line: False)
    assert predict_with_edited_lines(tmp_path / "masked", is_masked) == original_scores
    assert predict_with_edited_lines(tmp_path / "visible", lambda line: line.start < question.start) != original_scores
    option_texts = {option for question in dataset.questions for option in question.options}
    assert option_texts.isdisjoint(line.text for clip in remove_masked_lines(dataset) for line in clip.dialogue)


def test_short_documents_and_shuffled_labels_give_low_confidence(training_films, workspace, text_models):
    dataset = library.load_dataset(training_films)
    table = get_line_table(Workspace.open(workspace), dataset, torch.device("cpu"), text_models["text_encoder"])
    documents = build_speaker_documents(dataset.clips.values(), table.casts)
    train_documents = documents[:120]
    test_documents = documents[120:]
    short_documents = [
        replace(document, scene=replace(document.scene, dialogue=document.scene.dialogue[:4]))
        for document in test_documents
    ]
    groups = {clip.name: clip.group for clip in dataset.clips.values()}
    traits = {key: MBTI.encode(label) for key, label in dataset.types().items()}
    shuffled_traits = dict(zip(traits, random.Random(0).sample(list(traits.values()), len(traits))))
    predictor = fit_profiles(train_documents, traits, groups, table, 0).predictor
    shuffled_predictor = fit_profiles(train_documents, shuffled_traits, groups, table, 0).predictor

    def compute_confidence(predictor, documents):
        return np.abs(predict_profile_traits(predictor, documents, table) - 0.5).mean()

    assert compute_confidence(predictor, test_documents) > 0.35
    assert compute_confidence(predictor, short_documents) < 0.15
    assert compute_confidence(shuffled_predictor, test_documents) < 0.1
