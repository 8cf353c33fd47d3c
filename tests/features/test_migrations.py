"""Features from an older decoder version remain valid, unless it misdecoded their clip."""

from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from phmr.core.errors import WorkError
from phmr.features import migrations
from phmr.features.extraction import extract_in_process
from phmr.features.identity import hash_video
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.stages.workspace import Workspace

from fixtures import get_frame_passthrough_options, make_video, run_ffmpeg

MISDECODED_CLIPS = {"delayed", "concatenated", "cover_art", "hdr", "rotated", "corrupt"}


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    """The path of each test clip, by name."""
    directory = tmp_path_factory.mktemp("media")
    simple = make_video(directory / "simple.mp4", 6, "64x48")
    run_ffmpeg("-i", simple, "-f", "lavfi", "-i", "sine=d=6", "-c:v", "copy", "-c:a", "aac", directory / "audio.mkv")
    delayed_inputs = ("-itsoffset", 2, "-i", simple, "-f", "lavfi", "-i", "sine=d=8")
    run_ffmpeg(*delayed_inputs, *get_frame_passthrough_options(), "-c:v", "copy", directory / "delayed.mkv")
    segment = make_video(directory / "segment.ts", 3, "64x48")
    (directory / "concatenated.ts").write_bytes(segment.read_bytes() * 2)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, options in (("frames", {}), ("rotated", {"exif": exif})):
        (directory / name).mkdir()
        Image.new("RGB", (128, 96)).save(directory / name / "1.jpg", **options)
    cover = directory / "frames/1.jpg"
    run_ffmpeg("-i", simple, "-i", cover, "-map", 0, "-map", 1, "-c", "copy", directory / "cover_art.mkv")

    hdr_options = ("-vf", "setparams=color_trc=smpte2084", "-color_trc", "smpte2084", "-c:v", "ffv1")
    make_video(directory / "hdr.mkv", 1, "64x48", options=hdr_options)
    data = simple.read_bytes()
    third = len(data) // 3
    (directory / "corrupt.mp4").write_bytes(data[:third] + b"\x55" * third + data[2 * third :])
    return {path.stem: path for path in directory.iterdir()}


def run_extraction(workspace, videos):
    return extract_in_process(workspace, [apply_plan(workspace, plan_extraction(workspace, videos))])


def read_files(workspace):
    return {path: path.read_bytes() for path in workspace.root.rglob("*") if path.is_file()}


@pytest.fixture
def old_workspace(media, tmp_path):
    """A workspace in which every clip has complete features from decoder version 0."""
    workspace = Workspace.open(tmp_path / "workspace", "demo", overrides=["video.backbone_3d=none"])
    run_extraction(workspace, resolve_video_source([media["simple"]]))
    store = workspace.open_store()
    [(segment, rows)] = store.read(store.load_catalog())
    store.drop([segment])
    store.commit((replace(segment, source=hash_video(path, 3), decoder=0), rows) for path in media.values())
    return workspace


def test_only_misdecoded_clips_are_extracted_again_and_verification_is_cached(old_workspace, media, monkeypatch):
    videos = resolve_video_source(list(media.values()))
    valid_clips = media.keys() - MISDECODED_CLIPS
    files_before = read_files(old_workspace)
    plan_before = plan_extraction(old_workspace, videos)
    assert read_files(old_workspace) == files_before
    assert {item.clip for item in plan_before.pending} == MISDECODED_CLIPS
    features_before = plan_before.collect_features(old_workspace.open_store().load_catalog())
    assert features_before.clips.keys() == valid_clips

    # The second plan reuses this process's check results.
    monkeypatch.setattr(migrations, "probe_video", None)
    result = run_extraction(old_workspace, videos)
    assert result.counts.computed == len(MISDECODED_CLIPS) - 1
    assert list(result.failures) == ["corrupt"]

    # A new process relies on the markers in the store.
    monkeypatch.setattr(migrations, "_check_results", {})
    plan_after = plan_extraction(old_workspace, videos)
    assert [item.clip for item in plan_after.pending] == ["corrupt"]
    features = plan_after.collect_features(old_workspace.open_store().load_catalog())
    assert features.select_clips(valid_clips).compute_key() == features_before.select_clips(valid_clips).compute_key()
    assert features.clips["delayed"].rows == 6
    assert "corrupt" not in features.clips


def test_cached_only_error_names_the_misdecoded_clip(old_workspace, media):
    with pytest.raises(WorkError, match="delayed: an earlier release decoded its video incorrectly"):
        plan_extraction(old_workspace, resolve_video_source([media["simple"], media["delayed"]]), cached_only=True)


def test_unverified_features_are_used_if_the_video_or_ffmpeg_is_missing(old_workspace, media, tmp_path, monkeypatch):
    videos = resolve_video_source([media["delayed"]])
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert apply_plan(old_workspace, plan_extraction(old_workspace, videos)).cached_count == 1
    missing_videos = replace(videos, media={"delayed": tmp_path / "missing.mkv"})
    assert plan_extraction(old_workspace, missing_videos).cached_count == 1
    assert plan_extraction(old_workspace, videos).cached_count == 0
