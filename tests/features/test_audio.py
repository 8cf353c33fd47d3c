"""Audio follows the presentation timeline, and a window's features depend only on the audio inside it."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from phmr import load_features
from phmr.features.audio import SAMPLE_RATE, decode_audio
from phmr.features.video.probe import probe_video

from fixtures import get_frame_passthrough_options, make_video, read_rows, run_ffmpeg

LOSSY_AUDIO_CODECS = ("-c:v", "mpeg2video", "-c:a", "aac")
LOSSLESS_AUDIO_CODECS = ("-c:v", "mpeg4", "-c:a", "pcm_s16le")
TONE_FROM_4_TO_5 = "0.5*sin(3000*T)*between(T,4,5)"


@pytest.fixture(scope="session")
def whisper_override(tmp_path_factory):
    """The setting override that selects a tiny untrained Whisper model."""
    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(d_model=16, encoder_layers=2, decoder_layers=1, init_std=0.3, **sizes)
    directory = tmp_path_factory.mktemp("whisper")
    transformers.WhisperModel(config).save_pretrained(directory)
    return f"audio.encoder={directory}"


def make_episode(path, waveform, video_start=0, audio_start=0, container_start=0, codecs=LOSSY_AUDIO_CODECS):
    """Write a 9 s video whose audio is `waveform`, an ffmpeg expression of the presentation time T."""
    expression = waveform.replace("T", f"(t+{audio_start})")
    video_input = ["-f", "lavfi", "-i", f"testsrc2=size=64x48:rate=25:duration={9 - video_start}"]
    audio_input = ["-itsoffset", container_start + audio_start]
    audio_input += ["-f", "lavfi", "-i", f"aevalsrc='{expression}':d={9 - audio_start}:s=48000"]
    offset_filter = f"setpts=PTS+{container_start + video_start}/TB"
    path.parent.mkdir(exist_ok=True)
    run_ffmpeg(
        "-copyts", *video_input, *audio_input, "-vf", offset_filter, *get_frame_passthrough_options(), *codecs, path
    )
    return path


def find_tone_boundaries(path):
    """Return the times at which the decoded audio becomes loud or quiet, at a resolution of 10 ms."""
    blocks = decode_audio(path, probe_video(path, 3)).reshape(-1, SAMPLE_RATE // 100)
    is_loud = np.abs(blocks).max(1) > 5000
    return np.flatnonzero(np.diff(is_loud)) / 100


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(
    "start_times", [{}, {"video_start": 2}, {"audio_start": 2}, {"audio_start": 1, "container_start": 70}]
)
def test_tone_is_decoded_at_its_presentation_time(tmp_path, suffix, start_times):
    path = make_episode(tmp_path / f"a.{suffix}", TONE_FROM_4_TO_5, **start_times)
    assert find_tone_boundaries(path) == pytest.approx([4, 5], abs=0.06)


def test_audio_is_continuous_across_a_timestamp_restart(tmp_path):
    segment_bytes = make_episode(tmp_path / "segment.ts", TONE_FROM_4_TO_5).read_bytes()
    (tmp_path / "concatenated.ts").write_bytes(segment_bytes * 2)
    assert find_tone_boundaries(tmp_path / "concatenated.ts") == pytest.approx([4, 5, 13, 14], abs=0.06)


def test_audio_change_affects_only_the_windows_that_it_overlaps(tmp_path, whisper_override):
    videos = tmp_path / "videos"
    for name, amplitude in (("original", 0), ("changed", 0.8)):
        waveform = f"0.01*sin(900*T)+{amplitude}*sin(5000*T)*between(T,3.01,5.99)"
        make_episode(videos / f"{name}.mkv", waveform, codecs=LOSSLESS_AUDIO_CODECS)
    make_video(videos / "silent.mp4", 3)
    features = load_features(videos, modality="audio", workspace=tmp_path / "workspace", overrides=[whisper_override])
    is_changed = (features["original"].values != features["changed"].values).any(1)
    assert is_changed.tolist() == [False, False, True, True, False, False]
    assert features["original"].times[-1].tolist() == [7.5, 9]
    assert features["silent"].values.shape == (2, 32)
    assert not features["silent"].values.any()


def test_audio_features_are_used_in_training_and_prediction(phmr, show, whisper_override, tmp_path):
    for index in range(7):
        (show / f"videos/ep0{index}.mp4").unlink()
        make_episode(show / f"videos/ep0{index}.mkv", f"0.5*sin({900 + 700 * index}*T)", codecs=LOSSLESS_AUDIO_CODECS)
    settings = ["--set=modalities=audio,dialogue", f"--set={whisper_override}"]
    outcome = phmr("run", show, *settings)
    assert outcome.get_computed_counts()["features"] == 8
    assert next(iter(outcome.json["test_accuracy"])) == "PRM, D+A"
    assert "1 of 8 clips have no audio." in outcome.json["notes"]
    assert (
        phmr("run", show, *settings).get_computed_counts()
        == phmr("run", show, "--dry-run", *settings).get_computed_counts()
        == {}
    )

    phmr("predict", show, "--out", tmp_path / "before")
    make_episode(show / "videos/ep00.mkv", "0.5*sin(9000*T)", codecs=LOSSLESS_AUDIO_CODECS)
    phmr("predict", show, "--out", tmp_path / "after")
    changed_clips = set()
    for before, after in zip(read_rows(tmp_path / "before"), read_rows(tmp_path / "after")):
        if before["probabilities"] != pytest.approx(after["probabilities"]):
            changed_clips.add(before["id"][:4])
    assert changed_clips == {"ep00"}


def test_bundle_with_an_unpinned_encoder_revision_predicts(phmr, show, whisper_override, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--lab--whisper"
    shutil.copytree(whisper_override.partition("=")[2], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with monkeypatch.context() as patch:
        patch.setattr("phmr.features.text.model_identity._resolve_hub_name", lambda name, option, refresh: name)
        phmr("run", show, "--set=modalities=audio", "--set=audio.encoder=lab/whisper@main")
    [bundle] = tmp_path.glob("workspace/models/*/bundle.json")
    assert "lab/whisper@main" in bundle.read_text()
    phmr("predict", show, "--out", tmp_path / "out.jsonl")
