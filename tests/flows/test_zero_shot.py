"""The `llm` reasoner through the flows and the bundles."""

import pytest

import phmr as library
from phmr.models.reasoners.llm import LlmReasoner

from fixtures import BEHAVIOR_ONLY, make_set_options, read_rows
from llm_fixtures import answer_with_last_option, make_completion

pytestmark = pytest.mark.usefixtures("figure_stub")

API_KEY = "sk-test-0123456789"


def test_a_text_model_ignores_video_and_never_scores_the_training_split(
    phmr, small_show, generative_models, tmp_path, monkeypatch
):
    scored_ids = set()
    score = LlmReasoner.score

    def record_ids(network, batch):
        scored_ids.update(example.id for example in batch.examples)
        return score(network, batch)

    monkeypatch.setattr(LlmReasoner, "score", record_ids)
    template = tmp_path / "prompt.jinja"
    template.write_text("{{ personality }} {{ before[-1:] }} Next:")
    options = make_set_options(
        "model.reasoner=llm", f"model.llm={generative_models['causal']}", f"model.llm_prompt={template}"
    )
    summary = phmr("run", small_show, *options).json
    assert summary["stages"]["features"]["computed"] == 0
    assert "The LLM reads text only, so it ignores video and audio." in summary["notes"]
    assert {"LLM, D+B", "LLM, D+B, anonymized", "LLM, options only"} <= summary["test_accuracy"].keys()
    dataset = library.load_dataset(small_show)
    assert scored_ids == {question.id for split in ("dev", "test") for question in dataset.labelled(split)}

    assert phmr("run", small_show, "--dry-run", *options).get_computed_counts() == {}
    template.write_text("{{ before }} Then:")
    assert "model.llm_prompt" in phmr("run", small_show, "--dry-run", *options).out
    template.unlink()
    prediction = phmr("predict", small_show, "--out", tmp_path / "out", "--split=test").json
    assert prediction["accuracy"] == pytest.approx(summary["accuracy"]["test"])
    model = library.load_model(workspace=tmp_path / "workspace")
    assert sum(model.ask(["Ana waves.", "Ana laughs."], before="Bo: Hi.").probabilities) == pytest.approx(1)


def test_a_vision_language_model_gets_frames_without_a_pretrained_backbone(
    phmr, small_show, generative_models, tmp_path
):
    options = make_set_options("model.reasoner=llm", f"model.llm={generative_models['vision_language']}")
    options += make_set_options("modalities=video", "model.llm_frames=1", "controls=false")
    summary = phmr("run", small_show, *options).json
    model = library.load_model(workspace=tmp_path / "workspace")
    assert str(model.bundle.recipes["video"]).startswith("mean_color")
    # Each distinct prompt is cached, so an unchanged cache shows that `predict` got the same frames.
    cache_file = tmp_path / "workspace/llm/likelihoods.sqlite"
    cached_bytes = cache_file.read_bytes()
    prediction = phmr("predict", small_show, "--out", tmp_path / "out", "--split=test").json
    assert prediction["accuracy"] == pytest.approx(summary["accuracy"]["test"])
    assert cache_file.read_bytes() == cached_bytes
    question = library.load_dataset(small_show).labelled("test")[0]
    assert (
        model.ask(question.options, person=question.person).probabilities
        != read_rows(tmp_path / "out")[0]["probabilities"]
    )
    text_model_option = f"--set=model.llm={generative_models['causal']}"
    assert "reads none of modalities=video" in phmr("run", small_show, *options, text_model_option, status=2).err


@pytest.mark.usefixtures("any_model_is_eligible")
def test_a_server_gets_the_requests_of_the_dry_run_and_only_when_its_url_is_given(
    phmr, text_show, llm_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    llm_server.respond = lambda body: answer_with_last_option(body) if len(body) % 3 else make_completion(API_KEY)
    url_option = f"--set=model.llm_url={llm_server.url}"
    options = [
        BEHAVIOR_ONLY,
        url_option,
        *make_set_options("model.reasoner=llm", "model.llm=any", "model.llm_orders=1"),
    ]
    dry_run = phmr("run", text_show, "--dry-run", *options).json
    assert not llm_server.bodies
    result = phmr("retrain", text_show, *options)
    assert len(llm_server.bodies) == len(set(llm_server.bodies)) == dry_run["requests"] < dry_run["tokens"]
    assert any("replies were unparsable" in note for note in result.json["notes"])
    assert phmr("run", text_show, "--dry-run", "--force=train", *options).json["requests"] == 0
    assert API_KEY not in result.out + result.err
    assert not any(API_KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    llm_server.bodies.clear()
    predict_arguments = ["predict", text_show, "--out", tmp_path / "out"]
    assert "a saved URL is never contacted" in phmr(*predict_arguments, status=2).err
    prediction = phmr(*predict_arguments, "--split=test", url_option).json
    assert prediction["accuracy"] == pytest.approx(result.json["accuracy"]["test"])
    assert any("replies were unparsable" in note for note in prediction["notes"])
    assert any(row["answer"] is None for row in read_rows(tmp_path / "out"))
    assert (
        "for the champion"
        in phmr("retrain", text_show, BEHAVIOR_ONLY, "--set=controls=false").json["decision"]["reason"]
    )
    assert not llm_server.bodies


def test_an_anonymized_study_or_saved_model_sends_no_name(phmr, text_show, llm_server, tmp_path):
    options = make_set_options("model.reasoner=llm", f"model.llm_url={llm_server.url}", "model.llm_orders=1")
    options += ["--tables=5", BEHAVIOR_ONLY, *make_set_options("anonymize=true", "study.seeds=2")]
    request_count = phmr("study", text_show, "--dry-run", *options).json["requests"]
    assert "LLM, B, anonymized" in phmr("study", text_show, *options).json["test_accuracy"]
    assert len(llm_server.bodies) == request_count > 0
    names = [character.name for character in library.load_dataset(text_show).characters]
    phmr("run", text_show, *(option for option in options if option != "--tables=5"), "--set=controls=false")
    model = library.load_model(workspace=tmp_path / "workspace", overrides={"model.llm_url": llm_server.url})
    model.ask([f"{names[0]} hugs {names[1]}.", "Nobody moves."], person=names[0], before=f"{names[2]} enters.")
    assert b"Person 1 hugs Person 3." in llm_server.bodies[-1]
    assert not any(name.encode() in body for name in names for body in llm_server.bodies)
