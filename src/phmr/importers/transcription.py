"""Transcribe videos with Whisper, with word timestamps. Transcripts are cached by video, model and language."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from phmr.core.devices import limit_threads
from phmr.core.errors import InputError
from phmr.core.hashing import hash_file, hash_values
from phmr.core.progress import show_progress
from phmr.core.text import normalize_text
from phmr.corpus.records import Line
from phmr.features.audio import SAMPLE_RATE, decode_audio
from phmr.features.runtime import Runtime
from phmr.features.text.model_identity import identify_text_model, pin_model_name
from phmr.features.verification import verify_model_once
from phmr.features.video.probe import VideoError, probe_video, require_ffmpeg
from phmr.store.results import Ref

with limit_threads(1):  # Importing silero_vad sets PyTorch to one thread; this restores the thread count.
    from silero_vad import load_silero_vad
    from silero_vad.sequence_vad import get_speech_timestamps_sequence

# Part of the cache key. Increment it when the same audio and model would give a different transcript.
_TRANSCRIPT_VERSION = 1
_OPTION_PREFIX = "--whisper "
_WORDS_ADAPTER = TypeAdapter(list[Line])
# Whisper's input window is 30 s.
_MAX_CHUNK_SECONDS = 28
# A line ends at the end of a sentence, at a pause of this many seconds, or at this many words.
_MIN_PAUSE_SECONDS = 0.8
_MAX_LINE_WORDS = 16
_SENTENCE_END_MARKS = tuple(".!?。！？")
# Whisper's temperature fallback: a chunk with low log-probability or repetitive output is decoded again by sampling.
_DECODING_OPTIONS = {
    "temperature": (0.0, 0.4, 0.8),
    "compression_ratio_threshold": 1.35,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
    "condition_on_prev_tokens": False,
    "num_beams": 1,
}


@dataclass(frozen=True)
class SpeechChunk:
    """Speech segments that are concatenated into one Whisper input, as (start, end) sample indices in the audio."""

    segments: Sequence[tuple[int, int]]

    def extract_samples(self, audio: np.ndarray) -> np.ndarray:
        """Concatenate this chunk's segments of `audio`."""
        return np.concatenate([audio[start:end] for start, end in self.segments])

    def to_presentation_time(self, start: float, end: float) -> tuple[float, float]:
        """Convert a word's span from chunk time to video time, clipped to the segment that contains its midpoint."""
        chunk_ends = np.cumsum([last - first for first, last in self.segments]) / SAMPLE_RATE
        index = min(int(np.searchsorted(chunk_ends, (start + end) / 2)), len(chunk_ends) - 1)
        segment_start, segment_end = (sample / SAMPLE_RATE for sample in self.segments[index])
        span = np.array([start, end]) + segment_end - chunk_ends[index]
        span = np.clip(span, segment_start, segment_end).round(3)
        return float(span[0]), float(span[1])


def transcribe_videos(
    runtime: Runtime, videos: Mapping[str, Path], model: str, language: str | None
) -> tuple[dict[str, list[Line]], int]:
    """Return the lines of each of `videos`, and the number of videos whose transcript was not cached."""
    require_ffmpeg()
    model_key = identify_text_model(model, _OPTION_PREFIX)
    device = runtime.settings.device
    lines_by_clip: dict[str, list[Line]] = {}
    computed_count = 0
    with show_progress("Transcribing", len(videos), "episodes") as progress:
        for video_count, (clip_name, path) in enumerate(videos.items(), 1):
            try:
                key = hash_values(_TRANSCRIPT_VERSION, hash_file(path), model_key, language)
                ref = Ref(stage="transcript", key=key)
                transcribe = functools.partial(_transcribe_video, path, pin_model_name(model), language, device)
                if not runtime.results.ensure_json(ref, transcribe).cached:
                    computed_count += 1
            except (VideoError, OSError) as error:
                raise InputError(str(error), path) from None
            words = _WORDS_ADAPTER.validate_json(runtime.results.load_json(ref))
            lines_by_clip[clip_name] = list(_group_words_into_lines(words))
            progress.update(video_count)
    if any(lines_by_clip.values()):
        verify_model_once(runtime, ("transcript", model_key), lambda: _load_pipeline(pin_model_name(model), device))
    return lines_by_clip, computed_count


def find_speech_chunks(audio: np.ndarray) -> Iterator[SpeechChunk]:
    """Yield the speech in the float samples `audio`, packed into chunks that fit Whisper's input window."""
    segments: list[tuple[int, int]] = []
    sample_count = 0
    for start, end in _detect_speech(audio):
        if segments and sample_count + end - start > _MAX_CHUNK_SECONDS * SAMPLE_RATE:
            yield SpeechChunk(segments)
            segments = []
            sample_count = 0
        segments.append((start, end))
        sample_count += end - start
    if segments:
        yield SpeechChunk(segments)


def _detect_speech(audio: np.ndarray) -> list[tuple[int, int]]:
    """Return the (start, end) sample indices of the speech in `audio`, by voice activity detection."""
    detector: Any = load_silero_vad(sequence=True)
    # The threshold is low because speech under music scores low, and a lost line is worse than a second of noise.
    segments = get_speech_timestamps_sequence(
        audio,
        detector,
        threshold=0.3,
        max_speech_duration_s=_MAX_CHUNK_SECONDS,
        min_silence_duration_ms=500,
        speech_pad_ms=250,
    )
    return [(segment["start"], segment["end"]) for segment in segments]


@functools.lru_cache(maxsize=1)
def _load_pipeline(model: str, device: str) -> Any:
    import torch
    import transformers

    from phmr.core.devices import resolve_devices
    from phmr.models.pretrained_loading import load_pretrained, load_whisper

    network = load_whisper(transformers.WhisperForConditionalGeneration, model, _OPTION_PREFIX, dtype=torch.float32)
    # Word timestamps need the generation config. If only the audio encoder filled the cache, the network loads
    # without it, so load it explicitly.
    network.generation_config = load_pretrained(transformers.GenerationConfig, model, _OPTION_PREFIX)
    processor = load_pretrained(transformers.WhisperProcessor, model, _OPTION_PREFIX)
    components = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    first_device = resolve_devices(device)[0]
    return transformers.pipeline("automatic-speech-recognition", network, device=first_device, **components)


def _transcribe_video(path: Path, model: str, language: str | None, device: str) -> bytes:
    """Transcribe the video at `path` to a JSON list of timed words, each including its leading space."""
    import torch

    probe = probe_video(path, 1)
    # Truncate the audio so that no word ends after the video.
    samples = decode_audio(path, probe)[: round(probe.duration * SAMPLE_RATE)]
    audio = samples.astype("float32") / (1 << 15)
    torch.manual_seed(0)
    words: list[Line] = []
    for chunk in find_speech_chunks(audio):
        try:
            chunk_words = _transcribe_chunk(chunk.extract_samples(audio), model, language, device)
        except ValueError as error:
            raise InputError(f"transcription with {model} failed: {str(error)[:200]}", path) from None
        words += [Line(*chunk.to_presentation_time(word.start, word.end), word.text) for word in chunk_words]
    return _WORDS_ADAPTER.dump_json(words)


def _transcribe_chunk(audio: np.ndarray, model: str, language: str | None, device: str) -> list[Line]:
    pipeline = _load_pipeline(model, device)
    options: dict[str, Any] = dict(_DECODING_OPTIONS)
    if getattr(pipeline.model.generation_config, "is_multilingual", False):
        options |= {"task": "transcribe", "language": language and language.partition("-")[0]}
    output = pipeline({"raw": audio, "sampling_rate": SAMPLE_RATE}, return_timestamps="word", generate_kwargs=options)
    words = []
    for word in output["chunks"]:
        start, end = word["timestamp"]
        words.append(Line(start, max(end or start, start), word["text"]))
    return words


def _group_words_into_lines(words: Sequence[Line]) -> Iterator[Line]:
    line_words: list[Line] = []
    for next_index, word in enumerate(words, 1):
        line_words.append(word)
        ends_sentence = word.text.rstrip("\"'”").endswith(_SENTENCE_END_MARKS)
        precedes_pause = next_index == len(words) or words[next_index].start - word.end >= _MIN_PAUSE_SECONDS
        if ends_sentence or precedes_pause or len(line_words) == _MAX_LINE_WORDS:
            text = normalize_text("".join(word.text for word in line_words))
            if text:
                yield Line(min(word.start for word in line_words), max(word.end for word in line_words), text)
            line_words = []
