"""The masked span doesn't affect any logit, whatever the start times of a file's video, audio and subtitles."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pysubs2
import pytest
import torch

from phmr.corpus.formats.dataset_reader import parse_dataset
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.experiments.fitting import load_feature_tables
from phmr.features import extraction
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.models.settings import ModelSettings
from phmr.stages.importing import import_show
from phmr.stages.workspace import Workspace
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions
from phmr.training.settings import View
from phmr.training.trainer import compute_logits

from fixtures import get_frame_passthrough_options, run_ffmpeg, write_rows

FRAME_RATE = 20
DURATION = 12
CPU = torch.device("cpu")
MODALITIES = ("dialogue", "video")
# The audio encoder shifts a file's start by an unpredictable amount of up to this many seconds.
MAX_ENCODER_DELAY = 0.05
ACTIONS = ("opens the window", "drinks cold tea", "laughs quite loudly", "drops a plate")


@dataclass
class Episode:
    """A synthetic episode. `container_start` is a raw timestamp; the other times are on the presentation timeline."""

    suffix: str
    container_start: float
    video_start: float
    audio_start: float
    subtitle_start: float
    masked_span: tuple[float, float]

    @classmethod
    def sample(cls, rng, suffix, is_video_delayed):
        delay = round(rng.uniform(0.2, 3), 2)
        # The span is aligned to windows, so that no extra masked time can compensate for a timeline error.
        span_start = 1.5 * rng.choice([2, 3])
        return cls(
            suffix=suffix,
            container_start=rng.choice([0, rng.randint(2, 900)]),
            video_start=delay if is_video_delayed else 0,
            audio_start=0 if is_video_delayed else delay,
            subtitle_start=rng.uniform(0, 2),
            masked_span=(span_start, span_start + 3),
        )

    def write(self, path, altered_span):
        """Write the episode to `path`, with different frames and subtitles inside `altered_span`."""
        altered_start = altered_span[0] + MAX_ENCODER_DELAY
        altered_end = altered_span[1] - MAX_ENCODER_DELAY
        times = self.video_start + np.arange(int(FRAME_RATE * (DURATION - self.video_start))) / FRAME_RATE
        frames = np.random.default_rng(0).integers(0, 120, (len(times), 16, 16), np.uint8)
        frames[(times >= altered_start) & (times < altered_end)] += 130
        frames_path = path.parent.parent / "raw.gray"
        frames_path.write_bytes(frames.tobytes())

        # MPEG-TS has no text tracks, so its subtitles go in a sidecar file.
        is_embedded = self.suffix != "ts"
        subtitles_path = path.parent.parent / "lines.srt" if is_embedded else path.with_suffix(".srt")
        cues = pysubs2.SSAFile()
        for start in np.arange(self.subtitle_start, DURATION - 1, 0.4):
            is_altered = start + 0.3 > altered_start and start < altered_end
            start_ms = round(1000 * (start + self.container_start * is_embedded))
            text = f"Bob: a {'plate' if is_altered else 'window'}, number {len(cues)}."
            cues.append(pysubs2.SSAEvent(start_ms, start_ms + 300, text=text))
        cues.save(subtitles_path)

        inputs = ["-f", "rawvideo", "-pix_fmt", "gray", "-s", "16x16", "-r", FRAME_RATE, "-i", frames_path]
        inputs += ["-itsoffset", self.container_start + self.audio_start]
        inputs += ["-f", "lavfi", "-i", f"sine=duration={DURATION - self.audio_start}"]
        if is_embedded:
            inputs += ["-i", subtitles_path, "-c:s", "mov_text" if self.suffix == "mp4" else "srt"]
        video_offset = self.container_start + self.video_start
        offset_options = ["-vf", f"settb=1/1000,setpts=PTS+{video_offset}/TB", "-enc_time_base:v", "1:1000"]
        lossless_options = ["-c:v", "libx264", "-qp", 0, "-preset", "ultrafast", "-pix_fmt", "yuv420p"]
        run_ffmpeg(
            "-copyts",
            *inputs,
            *offset_options,
            *get_frame_passthrough_options(),
            *lossless_options,
            "-c:a",
            "aac",
            path,
        )


@pytest.mark.parametrize("seed", range(2))
def test_masked_frames_and_subtitles_do_not_affect_logits(tmp_path, seed):
    rng = random.Random(seed)
    episodes = {
        suffix: Episode.sample(rng, suffix, is_video_delayed=(seed + index) % 3 > 0)
        for index, suffix in enumerate(("mp4", "mkv", "ts"))
    }
    videos = tmp_path / "videos"
    videos.mkdir()
    notes = []
    for suffix, episode in episodes.items():
        start, end = episode.masked_span
        for variant, altered_span in (("original", (0, 0)), ("masked", (start, end)), ("visible", (end, end + 1.5))):
            episode.write(videos / f"{suffix}-{variant}.{suffix}", altered_span)
        spans = (episode.masked_span, (0, 0.5), (9, 9.5), (11, 11.5))
        for span, action in zip(spans, ACTIONS):
            notes.append({"clip": f"{suffix}-original", "start": span[0], "end": span[1], "text": f"Ann {action}."})
    (tmp_path / "cast.csv").write_text("name,mbti\nAnn,INTJ\nBob,ESFP\n")
    show = tmp_path / "show"
    import_show(write_rows(tmp_path / "notes.jsonl", notes), tmp_path / "cast.csv", show, videos=videos, context=1)

    workspace = Workspace.open(tmp_path / "workspace", "demo", overrides=["video.backbone_3d=none"])
    plan = apply_plan(workspace, plan_extraction(workspace, resolve_video_source([show])))
    assert not extraction.extract_batch(workspace, plan).failures
    features = {"video": plan.collect_features(workspace.open_store().load_catalog())}
    dataset = parse_dataset(show).dataset
    dataset = replace(dataset, settings=dataset.settings.replace(context=60))
    settings = ModelSettings(width=16)
    lexicon = Lexicon(fit_vocabulary(dataset, 300), dataset.characters)
    encoder = Encoder(lexicon, settings, CPU, features, load_feature_tables(workspace, features))

    def score_question(question, clip, modality):
        view = View(modalities=(modality,))
        examples = encode_questions(workspace, encoder, dataset, [replace(question, clip=clip)], view, {})[0]
        torch.manual_seed(0)
        network = settings.get_spec("reasoner").build(settings, encoder.get_sizes((modality,), examples))
        for weight in network.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        return compute_logits(network, examples)

    for suffix, episode in episodes.items():
        key = (f"{suffix}-original", episode.masked_span[0])
        [question] = [candidate for candidate in dataset.questions if (candidate.clip, candidate.start) == key]
        for modality in MODALITIES:
            original = score_question(question, f"{suffix}-original", modality)
            assert torch.equal(score_question(question, f"{suffix}-masked", modality), original), (modality, episode)
            assert not torch.equal(score_question(question, f"{suffix}-visible", modality), original), (
                modality,
                episode,
            )
