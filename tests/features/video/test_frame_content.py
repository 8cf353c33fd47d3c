"""Stream selection, tone mapping, and the orientation and formats of image files."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from phmr.features.video.decode import decode_windows
from phmr.features.video.probe import VideoError, probe_video

from fixtures import make_video, run_ffmpeg

ORANGE = (200, 120, 80)
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])


def decode_all_windows(path):
    return list(decode_windows(path, probe_video(path, 3), 3))


def test_cover_art_is_never_selected_as_the_video_stream(tmp_path):
    video = make_video(tmp_path / "video.mkv", 4.5, "64x48")
    Image.new("RGB", (300, 300), "red").save(tmp_path / "cover.jpg")
    run_ffmpeg("-i", tmp_path / "cover.jpg", "-i", video, "-map", 0, "-map", 1, "-c", "copy", tmp_path / "both.mkv")
    assert np.array_equal(decode_all_windows(tmp_path / "both.mkv"), decode_all_windows(video))
    run_ffmpeg("-i", tmp_path / "cover.jpg", "-f", "lavfi", "-i", "sine=d=3", "-c:v", "copy", tmp_path / "song.mkv")
    with pytest.raises(VideoError, match="no video stream"):
        probe_video(tmp_path / "song.mkv", 3)


def decode_hdr_color(path, transfer, nits):
    """Encode the BT.709 color `nits` as a BT.2100 video at `path`, and return its decoded RGB value."""
    bt2020_nits = BT709_TO_BT2020 @ nits
    if transfer == "smpte2084":
        power = (bt2020_nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene_light = bt2020_nits / 1000 * (BT2020_LUMA @ bt2020_nits / 1000) ** (-0.2 / 1.2)
        highlights = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), highlights)
    luma = BT2020_LUMA @ signal
    yuv = [64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746]
    path.with_suffix(".yuv").write_bytes(np.repeat(np.round(yuv), 32 * 32).astype("<u2").tobytes())
    raw_input = ["-f", "rawvideo", "-pix_fmt", "yuv444p10le", "-s", "32x32", "-i", path.with_suffix(".yuv")]
    frame_tags = f"setparams=color_trc={transfer}:color_primaries=bt2020:colorspace=bt2020nc"
    stream_tags = ["-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"]
    run_ffmpeg(*raw_input, "-vf", frame_tags, *stream_tags, "-c:v", "ffv1", path)
    return decode_all_windows(path)[0][0][100, 100].astype(int)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_tone_mapped_to_sdr(tmp_path, transfer):
    path = tmp_path / "a.mkv"
    orange_nits = 203 * (np.array(ORANGE) / 255) ** 2.4
    assert decode_hdr_color(path, transfer, orange_nits) == pytest.approx(ORANGE, abs=3)
    white = decode_hdr_color(path, transfer, np.full(3, 203))
    highlight = decode_hdr_color(path, transfer, np.full(3, 900))
    assert 225 < white.min() <= white.max() < highlight.min()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    upright = Image.new("RGB", (32, 64))
    upright.paste("white", (0, 0, 16, 32))
    rotations = {6: Image.Transpose.ROTATE_90, 3: Image.Transpose.ROTATE_180, 8: Image.Transpose.ROTATE_270}
    for index, (orientation, rotation) in enumerate(rotations.items()):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        upright.transpose(rotation).save(tmp_path / f"{index}.{suffix}", exif=exif)
    [window] = decode_all_windows(tmp_path)
    assert window[0].shape == (448, 224, 3)
    assert np.abs(np.array(window, int) - np.array(upright.resize((224, 448)))).mean() < 3


def test_images_of_mixed_formats_are_all_decoded(tmp_path):
    for index in range(12):
        mode, suffix = (("RGB", "jpg"), ("L", "jpeg"), ("RGBA", "png"))[index % 3]
        Image.new("L", (64, 48), 20 * index).convert(mode).save(tmp_path / f"{index}.{suffix}")
    frames = np.concatenate(decode_all_windows(tmp_path))
    assert {round(frame.mean() / 20) for frame in frames} == set(range(12))


def test_image_with_a_different_aspect_ratio_is_padded(tmp_path):
    Image.new("RGB", (64, 32), "white").save(tmp_path / "1.jpg")
    Image.new("RGB", (32, 32), "white").save(tmp_path / "2.jpg")
    assert decode_all_windows(tmp_path)[0][-1].mean() == pytest.approx(255 / 2, abs=2)


def test_percent_sign_in_a_path_is_not_a_sequence_pattern(tmp_path):
    (tmp_path / "100%d").mkdir()
    Image.new("RGB", (32, 32), "white").save(tmp_path / "100%d/a%d 1.jpg")
    assert decode_all_windows(tmp_path / "100%d")[0][0].min() > 250


def test_error_names_the_invalid_image(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "1.jpg")
    (tmp_path / "2.jpg").write_bytes(bytes(100))
    with pytest.raises(VideoError, match=r"2\.jpg is not a valid image"):
        probe_video(tmp_path, 3)
