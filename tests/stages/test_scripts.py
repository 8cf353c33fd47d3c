"""`import show --scripts`, from files to a report."""

import itertools
import random
import shutil
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

import phmr as library
from phmr.corpus.hiding import NO_WINDOWS, scene_of

from fixtures import make_video, read_rows, run_ffmpeg

WORDS = ["".join(letters) for letters in itertools.product("bdgkmtp", "aiou", "lnr", "eo")]
PRONOUNS = {"Jerry": "his", "Mara": "her", "Otto": "his", "Vera": "her"}
MBTI_TYPES = ["INTJ", "ESFP", "ENTP", "ISFJ"]


def format_timestamp(seconds):
    return f"00:{seconds // 60:02}:{seconds % 60:02},000"


def extract_names(text):
    return [word.strip(".") for word in text.split() if word.istitle()]


def write_episode(directory, name, cast=PRONOUNS, scene_count=6):
    """Write a transcript and subtitles without speaker names. Return each subtitle's speaker."""
    rng = random.Random(name)
    script = []
    turns = []
    for _ in range(scene_count):
        script.append("[Scene: The harbour]")
        for person in rng.sample(list(cast), 4) + rng.sample(list(cast), 4):
            verb, noun, *words = rng.sample(WORDS, 8)
            addressee = rng.choice([other for other in cast if other != person])
            turns.append((person, f"{' '.join(words)}{rng.choice(['', f', {addressee}'])}."))
            script += [f"({person} {verb}es {cast[person]} {noun} on it.)", f"{person.upper()}: {turns[-1][1]}"]
    cues = []
    for index, (_, text) in enumerate(turns):
        start = 9 * index + 4
        cues.append(f"{index + 1}\n{format_timestamp(start)} --> {format_timestamp(start + 2)}\n{text}\n")
    for kind, suffix, parts in (("scripts", "txt", script), ("subtitles", "en.srt", cues)):
        (directory / kind).mkdir(exist_ok=True)
        (directory / kind / f"{name}.{suffix}").write_text("\n".join(parts))
    return [person for person, _ in turns]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def series(working_directory):
    return {f"ferry_s01e0{number}": write_episode(working_directory, f"ferry_s01e0{number}") for number in range(1, 6)}


@pytest.fixture
def films(working_directory):
    """Write nine films, each with a character named Jerry, whose MBTI type varies."""
    rows = []
    for number in range(9):
        cast = {name if name == "Jerry" else name + "abcdefghi"[number]: pronoun for name, pronoun in PRONOUNS.items()}
        write_episode(working_directory, f"Film {number}", cast, scene_count=4)
        rows += [f"Film {number},{name},{MBTI_TYPES[(number + index) % 4]}\n" for index, name in enumerate(cast)]
    Path("cast.csv").write_text("show,name,mbti\n" + "".join(rows))


IMPORT_WITH_SUBTITLES = ["import", "show", "--scripts", "scripts", "--subtitles", "subtitles", "--out", "show"]
IMPORT_WITH_CAST = ["import", "show", "--scripts", "scripts", "--characters", "cast.csv", "--out", "show"]


def test_subtitles_get_speakers_and_frequent_speakers_form_cast(phmr, series):
    Path("subtitles/ferry_s01e02.en.srt").rename("subtitles/Ferry.1x02.720p.srt")
    Path("scripts/README.txt").write_text("Saved from a fan's site.")
    summary = phmr(*IMPORT_WITH_SUBTITLES).json
    assert [script["placed"] for script in summary["scripts"]] == [1] * 5
    assert "README.txt: is not a script" in summary["notes"][0]
    assert Path("show/characters.csv").read_text() == "name,mbti,aliases\nJerry,,\nMara,,\nOtto,,\nVera,,\n"
    for name, clip in library.load_dataset("show").clips.items():
        assert [(line.start, line.speaker) for line in clip.dialogue] == [
            (9 * index + 4, person) for index, person in enumerate(series[name])
        ]
        assert (clip.behaviors[1].start, clip.behaviors[1].end) == (6, 13)


def test_study_with_single_cast_also_evaluates_unseen_characters(phmr, series):
    Path("cast.csv").write_text("name,mbti\n" + "".join(f"{name},{mbti}\n" for name, mbti in zip(PRONOUNS, MBTI_TYPES)))
    phmr(*IMPORT_WITH_SUBTITLES, "--characters", "cast.csv", "--ask", "none")
    study_result = phmr("study", "show", "--set=study.seeds=1", "--set=study.workers=1")
    assert study_result.get_computed_counts()["personality"] == 1 + 3
    assert [next(iter(row.values())) for row in study_result.json["tables"]["table-6"]] == ["D", "D, unseen characters"]


def test_mismatched_script_is_reported_and_listed_first_on_escaped_page(phmr, series):
    shutil.copy("scripts/ferry_s01e04.txt", "scripts/ferry_s01e03.txt")
    with Path("scripts/ferry_s01e01.txt").open("a") as file:
        file.write("\nMARA: <script>alert</script>")
    assert "does not match the subtitles of ferry_s01e03" in " ".join(phmr(*IMPORT_WITH_SUBTITLES).json["notes"])
    assert not any(row.get("speaker") for row in read_rows(Path("show/dialogue.jsonl")) if row["clip"].endswith("3"))
    check_summary = phmr("check", "show").json
    assert (check_summary["placed"]["ferry_s01e03"], check_summary["placed"]["ferry_s01e04"]) == (0, 1)
    assert "poorly-placed" in {problem["kind"] for problem in check_summary["problems"]}
    page = Path(check_summary["alignment"]).read_text()
    assert page.index("ferry_s01e03") < page.index("ferry_s01e01")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize("ask", ["behaviors", "lines"])
def test_distractors_are_entity_substituted_from_same_episode(phmr, series, ask):
    phmr(*IMPORT_WITH_SUBTITLES, "--ask", ask, "--context", "20")
    dataset = library.load_dataset("show")
    uses_by_text = defaultdict(list)
    assert len(dataset.questions) > 80
    for question in dataset.questions:
        scene = scene_of(question, dataset.clips[question.clip], NO_WINDOWS, dataset.settings)
        assert not {line.text for line in (*scene.dialogue, *scene.behaviors)} & set(question.options)
        names_by_option = [extract_names(option) for option in question.options]
        assert names_by_option == [names_by_option[0]] * 4
        assert (question.person in names_by_option[0]) == (ask == "behaviors")
        assert ask == "lines" or {option.split()[2] for option in question.options} == {PRONOUNS[question.person]}
        for index, option in enumerate(question.options):
            words = tuple(word.strip(".,") for word in option.split() if word.islower() and word not in ("his", "her"))
            uses_by_text[question.clip, words].append((question.person, index == question.answer))
    four_person_count = 0
    for uses in uses_by_text.values():
        assert sorted(is_gold for _, is_gold in uses) == [False, False, False, True]
        four_person_count += len({person for person, _ in uses}) == 4
    if ask == "lines":
        assert four_person_count == len(uses_by_text)
    else:
        assert four_person_count > len(uses_by_text) / 2
    problems = phmr("check", "show", "--set", "split.fold=0", "--set", "split.folds=3").json["problems"]
    assert {problem["kind"] for problem in problems} == {"untyped-speaker", "non-english"}


def test_films_with_shared_character_names_train_and_reject_video(phmr, films):
    phmr(*IMPORT_WITH_CAST)
    dataset = library.load_dataset("show")
    assert (dataset.types()["Jerry (Film 0)"], dataset.types()["Jerry (Film 1)"]) == ("INTJ", "ESFP")
    assert {(clip.show, clip.group, clip.has_nominal_times) for clip in dataset.clips.values()} == {
        (f"Film {number}", f"Film {number}", True) for number in range(9)
    }
    run_result = phmr("run", "show").json
    assert "nominal times" in run_result["notes"][0]
    for row in run_result["tables"]["characters"]:
        assert row["Type"] == dataset.types()[row["Character"]]
    model = library.load_model(workspace="workspace")
    assert model.ask(["a", "b"], person="Jerry", show="Film 1").notes == []
    with pytest.raises(library.InputError, match="give `show`"):
        model.ask(["a", "b"], person="Jerry")

    make_video(Path("show/videos/Film 0.mp4"), 1)
    assert "nominal times" in phmr("run", "show", status=2).err


def test_each_film_is_a_show_without_cast_list(phmr, films):
    phmr("import", "show", "--scripts", "scripts", "--out", "show")
    assert sum(character.name == "Jerry" for character in library.load_dataset("show").characters) == 9


def test_only_personality_predictor_is_trained_without_questions(phmr, films, request):
    phmr(*IMPORT_WITH_CAST, "--ask", "none")
    run_result = phmr("retrain", "show")
    assert "train" not in run_result.get_computed_counts()
    assert "is not significantly below" in run_result.json["decision"]["reason"]
    phmr("models", "promote", run_result.json["model"])
    request.getfixturevalue("any_model_is_eligible")
    assert "Hamming loss" in Path(run_result.json["report"]).read_text().partition("</h1>")[0]
    assert "dev speakers" in phmr("retrain", "show", "--set", "train.seed=1").json["decision"]["reason"]
    (jerry,) = phmr("personality", "show", "--speaker", "Jerry (Film 2)").json["speakers"]
    assert (jerry["name"], jerry["show"], jerry["given"]) == ("Jerry", "Film 2", "ENTP")
    assert "no questions" in phmr("predict", "show", "--out", "out.jsonl", status=2).err
    with pytest.raises(library.InputError, match="only predicts personality"):
        library.load_model(workspace="workspace").ask(["a", "b"])


def test_transcript_is_cached_and_aligned_to_script(phmr, working_directory, monkeypatch):
    from phmr.importers import transcription

    words = [" We", " are", " four", " tickets", " short.", " Count", " them", " once", " more."]
    chunks = [{"text": word, "timestamp": (index / 4, index / 4 + 0.25)} for index, word in enumerate(words)]
    input_durations = []

    class FakePipeline:
        model = SimpleNamespace(generation_config=None)

        def __call__(self, audio, **_):
            input_durations.append(len(audio["raw"]) / audio["sampling_rate"])
            return {"chunks": chunks}

    monkeypatch.setattr(transcription, "_load_pipeline", lambda *_: FakePipeline())
    monkeypatch.setattr(transcription, "_detect_speech", lambda audio: [(0, 20_000), (32_000, 48_000)])
    for directory in ("videos", "scripts", "whisper"):
        Path(directory).mkdir()
    Path("whisper/config.json").write_text("{}")
    run_ffmpeg(
        "-f", "lavfi", "-i", "testsrc2=size=64x48:rate=5", "-f", "lavfi", "-i", "sine", "-t", 3, "videos/ep1.mkv"
    )
    Path("scripts/ep1.txt").write_text("Mara: We are four tickets short.\nOtto: Count them once more.\nMara: No.")
    command = ["import", "show", "--videos", "videos", "--scripts", "scripts", "--transcribe", "--whisper", "whisper"]
    assert [phmr(*command, "--out", out).json["transcribed"] for out in ("one", "two")] == [1, 0]
    assert input_durations == [2.25]
    assert [[*row.values()][1:] for row in read_rows(Path("two/dialogue.jsonl"))] == [
        [0, 1.25, "Mara", "We are four tickets short."],
        [2, 3, "Otto", "Count them once more."],
    ]


def test_music_and_silence_do_not_load_whisper(phmr, working_directory):
    Path("whisper").mkdir()
    Path("whisper/config.json").write_text("{}")  # Loading this would fail.
    Path("videos").mkdir()
    audio_filter = "aevalsrc=sin(2*PI*440*t)*lt(t\\,3)/4+random(0)/500"
    run_ffmpeg(
        "-f", "lavfi", "-i", "testsrc2=size=64x48:rate=5", "-f", "lavfi", "-i", audio_filter, "-t", 6, "videos/ep1.mkv"
    )
    command = ["import", "show", "--videos", "videos", "--transcribe", "--whisper", "whisper", "--out", "show"]
    assert "no speech was detected" in phmr(*command, status=2).err
