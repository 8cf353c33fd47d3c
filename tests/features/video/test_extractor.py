"""`VideoExtractor` matches a reference implementation, regardless of batching."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from phmr.features.extractor_protocol import ClipFailure, ClipJob
from phmr.features.settings import VideoSettings
from phmr.features.video.extractor import VideoExtractor
from phmr.models.backbones import build_backbone

from fixtures import make_video
from reference import compute_cosine_similarities, compute_reference_features


def build_untrained_extractor(device, backbone_2d, backbone_3d="none", precision="auto"):
    weights = {"weights_2d": "untrained", "weights_3d": "untrained"}
    settings = VideoSettings(backbone_2d=backbone_2d, backbone_3d=backbone_3d, precision=precision, **weights)
    return VideoExtractor(settings, range(len(settings.list_backbones())), device)


def extract_features(extractor, *paths):
    """Return the feature matrix of each (clip, backbone index), omitting failed clips."""
    jobs = [ClipJob(path.stem, path, 3, dict.fromkeys(extractor.backbones, 0)) for path in paths]
    rows_by_key = defaultdict(list)
    for row in extractor.run(jobs):
        if not isinstance(row, ClipFailure):
            rows_by_key[row.job.clip, row.backbone].append(row.values)
    return {key: np.stack(rows) for key, rows in rows_by_key.items()}


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def small_extractor(device):
    return build_untrained_extractor(device, "resnet18.a1_in1k")


def test_paper_backbones_match_the_float32_reference(tmp_path, device):
    path = make_video(tmp_path / "a.mp4", seconds=2, size="320x240", rate=25, source="mandelbrot")
    names = ("resnet152.tv_in1k", "slowfast_r50")
    features = extract_features(build_untrained_extractor(device, *names), path)
    backbone_2d, backbone_3d = (build_backbone(name, "untrained") for name in names)
    for index, expected in enumerate(compute_reference_features(path, backbone_2d.network, backbone_3d.stages)):
        actual = features["a", index]
        assert actual.shape == (2, (2048, 2304)[index])
        assert compute_cosine_similarities(actual, expected).min() >= 0.999
        # The difference between the two windows must match too, or any two outputs of the network would pass.
        assert compute_cosine_similarities(np.diff(actual.astype(float), axis=0), np.diff(expected, axis=0)).min() > 0.9


def test_features_are_independent_of_other_clips_and_their_failures(small_extractor, tmp_path):
    clip = make_video(tmp_path / "a.mp4", 7)
    other_clip = make_video(tmp_path / "b.mp4", 4, source="mandelbrot")
    features = extract_features(small_extractor, other_clip, tmp_path / "absent.mp4", clip)
    assert set(features) == {("a", 0), ("b", 0)}
    assert (features["a", 0] == extract_features(small_extractor, clip)["a", 0]).all()


def test_out_of_memory_error_halves_the_batch_size(small_extractor, tmp_path):
    path = make_video(tmp_path / "a.mp4", 12)
    expected = extract_features(small_extractor, path)
    backbone = small_extractor.replicas[0][0]

    def run_with_memory_limit(pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return backbone(pixels)

    small_extractor.replicas[0][0] = run_with_memory_limit
    small_extractor.batch_sizes[0] = 8
    assert compute_cosine_similarities(extract_features(small_extractor, path)["a", 0], expected["a", 0]).min() > 0.9999
    assert small_extractor.batch_sizes[0] == 2


def test_tf32_is_disabled_only_during_extraction(tmp_path):
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)

    def get_precisions():
        return [backend.fp32_precision for backend in backends]

    initial_precisions = get_precisions()
    observed_precisions = set()
    extractor = build_untrained_extractor("cpu", "test_resnet.r160_in1k", precision="float32")
    extractor.backbones[0].register_forward_pre_hook(lambda *_: observed_precisions.update(get_precisions()))
    extract_features(extractor, make_video(tmp_path / "a.mp4", 2))
    assert observed_precisions == {"ieee"}
    assert get_precisions() == initial_precisions
