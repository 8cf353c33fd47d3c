"""Builds an `Example` from each masked scene, and batches them for reasoners that read text."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from phmr.core.errors import InputError
from phmr.corpus.anonymization import Pseudonymizer
from phmr.corpus.example import Example, VisibleFrame, VisibleLine, VisibleRows
from phmr.corpus.hiding import Scene
from phmr.corpus.modalities import TEXT_FIELDS, Modality
from phmr.corpus.records import Dataset, Question
from phmr.corpus.traits import describe_traits
from phmr.features.runtime import Runtime
from phmr.models.inputs import Batch
from phmr.models.llm.identity import get_frame_count
from phmr.training.batches import BATCHES_PER_BUCKET, Examples
from phmr.training.encoding import Encoder, FrameReader, SceneCast, select_nearest

# For sorting by length, a context counts up to this many characters, which is about what a model reads of it.
_MAX_COUNTED_CONTEXT_CHARACTERS = 400
# Close to the input size of most vision encoders.
_FRAME_HEIGHT = 384
_JPEG_QUALITY = 90


@dataclass(frozen=True, kw_only=True)
class TextExamples(Examples):
    """Examples whose batches have `Batch.examples`. Those are built on demand, since all would not fit in memory.

    Questions with equal `context_ids` have the same context, and are batched together so that it is encoded once.
    `context_lengths` is, for each question, the character count of its context and of all options asked about it.
    """

    build_example: Callable[[int], Example]
    context_ids: Tensor
    context_lengths: Tensor
    runtime: Runtime

    def get_batch(self, indices: Tensor, dtype: torch.dtype = torch.float32) -> Batch:
        """Return the batch of `indices`, with an `Example` for each."""
        examples = tuple(self.build_example(index) for index in indices.tolist())
        return replace(
            super().get_batch(indices, dtype),
            examples=examples,
            cache_directory=self.runtime.llm_cache_directory,
            is_ad_hoc=self.runtime.skip_text_cache,
        )

    def split_by_length(self, indices: Tensor, batch_size: int) -> list[Tensor]:
        """Split `indices` into batches of similar `context_lengths`, with equal contexts adjacent."""
        indices = indices[self.context_ids[indices].argsort(stable=True)]
        return list(indices[self.context_lengths[indices].argsort(stable=True)].split(batch_size))

    def shuffle_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Return the example indices of each batch of one epoch. It shuffles contexts, not single questions."""
        context_ranks = torch.randperm(int(self.context_ids.max()) + 1)
        buckets = context_ranks[self.context_ids].argsort(stable=True).split(batch_size * BATCHES_PER_BUCKET)
        batches = [batch for bucket in buckets for batch in self.split_by_length(bucket, batch_size)]
        return (batches[index] for index in torch.randperm(len(batches)).tolist())


def create_frame_reader(media: Mapping[str, Path], frame_rate: float) -> FrameReader:
    """Create a reader of the videos or frame directories in `media`, which maps clip names to paths."""

    def read_frames(clip: str, spans: Sequence[tuple[float, float]]) -> list[tuple[float, bytes]]:
        from phmr.features.video.seeking import seek_frames  # It imports PyAV.

        if clip not in media or not media[clip].exists():
            message = f"clip {clip!r} has video features but no video file, and model.llm reads frames"
            raise InputError(f"{message}; restore the file, or set model.llm_frames=0")
        frames = []
        for time, image in seek_frames(media[clip], spans, frame_rate, _FRAME_HEIGHT).values():
            buffer = io.BytesIO()
            image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
            frames.append((time, buffer.getvalue()))
        return sorted(frames)

    return read_frames


def add_text_examples(
    runtime: Runtime,
    examples: Examples,
    encoder: Encoder,
    dataset: Dataset,
    questions: Sequence[Question],
    scenes: Sequence[Scene],
    casts: Sequence[SceneCast] | None,
    *,
    anonymize: bool,
) -> TextExamples:
    """Extend the `examples` of `questions` with an `Example` for each of their masked `scenes` and `casts`."""
    builder = _ExampleBuilder(encoder, Pseudonymizer(dataset, encoder.lexicon.casts) if anonymize else None)

    def build_example(index: int) -> Example:
        return builder.build(questions[index], scenes[index], casts[index] if casts else {})

    ids_by_context: dict[tuple[object, ...], int] = {}
    context_ids = []
    lengths = []
    for question, scene in zip(questions, scenes):
        context_id = ids_by_context.setdefault((scene.clip, scene.start, scene.end, question.person), len(lengths))
        if context_id == len(lengths):
            character_count = sum(len(line.text) for line in (*scene.dialogue, *scene.behaviors))
            lengths.append(min(character_count, _MAX_COUNTED_CONTEXT_CHARACTERS))
        lengths[context_id] += sum(map(len, question.options))
        context_ids.append(context_id)
    return TextExamples(
        **vars(examples),
        build_example=build_example,
        runtime=runtime,
        context_ids=torch.tensor(context_ids),
        context_lengths=torch.tensor(lengths)[context_ids],
    )


class _ExampleBuilder:
    """Converts a `Scene`, which `scene_of` has already masked, to an `Example`."""

    def __init__(self, encoder: Encoder, pseudonymizer: Pseudonymizer | None) -> None:
        self.encoder = encoder
        self.pseudonymizer = pseudonymizer
        self.frame_count = get_frame_count(encoder.settings)
        self.clip_offsets = {modality: features.compute_offsets() for modality, features in encoder.features.items()}

    def build(self, question: Question, scene: Scene, cast: SceneCast) -> Example:
        """Build the example of `question`. Its person's traits are taken from `cast`."""
        lexicon = self.encoder.lexicon
        traits = cast.get(lexicon.casts.find_character(question.clip, question.person) or "")
        lines = [
            VisibleLine(modality, scene.compute_offset(line.start, line.end), line.text, line.speaker)
            for modality in TEXT_FIELDS
            for line in scene.get_lines(modality)
        ]
        example = Example(
            id=question.id,
            person=question.person,
            traits=tuple(traits) if traits else None,
            personality=describe_traits(lexicon.scheme, traits) if traits else None,
            lines=tuple(sorted(lines, key=lambda line: line.offset)),
            options=question.options,
            rows={modality: self._gather_rows(scene, modality) for modality, rows in scene.rows.items() if rows},
            frames=self._read_frames(scene),
        )
        return self.pseudonymizer.anonymize(example, question.clip, scene.clip) if self.pseudonymizer else example

    def _read_frames(self, scene: Scene) -> tuple[VisibleFrame, ...]:
        """Read a frame from each of the `frame_count` visible windows that are nearest the masked span."""
        if not (self.frame_count and scene.windows and self.encoder.read_frames):
            return ()
        times = self.encoder.features["video"].get_times(scene.clip)
        offsets = scene.compute_row_offsets("video", times)
        indices = select_nearest(offsets, [1] * len(offsets), self.frame_count)
        spans = [tuple(times[scene.windows[index]].tolist()) for index in indices]
        frames = self.encoder.read_frames(scene.clip, spans)
        return tuple(VisibleFrame(scene.compute_offset(time, time), jpeg) for time, jpeg in frames)

    def _gather_rows(self, scene: Scene, modality: Modality) -> VisibleRows:
        table = self.encoder.tables[modality]
        row_indices = torch.tensor(scene.rows[modality]) + self.clip_offsets[modality][scene.clip]
        offsets = scene.compute_row_offsets(modality, self.encoder.features[modality].get_times(scene.clip))
        return VisibleRows(table[row_indices.to(table.device)].float().cpu().numpy(), np.array(offsets))
