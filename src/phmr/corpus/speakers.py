"""The personality predictor's examples, and their split into train, dev and test."""

from dataclasses import dataclass

from phmr.core.hashing import hash_to_int
from phmr.corpus.casts import CastIndex
from phmr.corpus.hiding import Scene
from phmr.corpus.records import Clip, Dataset, Split
from phmr.corpus.words import split_words

# The number of partitions of the cast, each of which is held out in turn as unseen characters.
UNSEEN_PARTS = 3


@dataclass(frozen=True)
class SpeakerSplit:
    """The clips of each split, and the keys of the characters to train on (`learned`) and test on (`tested`).

    As in the paper, the predictor trains on spare clips, which have no question, if there are enough. Otherwise it
    trains on every training clip and `cross_fit` is set: the types for training questions must then come from models
    that did not see their groups. `has_unseen_test_cast` means that every test character is unseen, as with films.
    """

    train: list[Clip]
    dev: list[Clip]
    test: list[Clip]
    learned: set[str]
    tested: set[str]
    cross_fit: bool
    has_unseen_test_cast: bool

    @property
    def is_possible(self) -> bool:
        """Whether there is enough data for training, early stopping and testing."""
        groups = {clip.group for clip in self.train}
        return bool(self.dev and self.test and len(groups) > self.cross_fit)


def split_speakers(dataset: Dataset, unseen: int | None = None) -> SpeakerSplit:
    """Select the clips and characters of `dataset` for training, early stopping and testing the predictor.

    `unseen` is the index, below `UNSEEN_PARTS`, of a partition of the labelled characters to hold out for the test.
    """
    labelled_keys = sorted(dataset.types(), key=lambda key: hash_to_int("unseen", key))
    test_keys = set(labelled_keys if unseen is None else labelled_keys[unseen::UNSEEN_PARTS])
    train_keys = set(labelled_keys) if unseen is None else set(labelled_keys) - test_keys
    question_clip_names = {question.clip for question in dataset.questions}
    casts = CastIndex.from_dataset(dataset)

    def partition_clips(split: Split, speaker_keys: set[str]) -> tuple[list[Clip], list[Clip]]:
        """Return the clips of `split` where any of `speaker_keys` speaks: those without questions, and those with."""
        spare_clips = []
        question_clips = []
        for clip in dataset.clips.values():
            if clip.split != split or speaker_keys.isdisjoint(casts.get_speaker_keys(clip)):
                continue
            if clip.name in question_clip_names:
                question_clips.append(clip)
            else:
                spare_clips.append(clip)
        return spare_clips, question_clips

    def collect_speaker_keys(clips: list[Clip]) -> set[str]:
        return {key for clip in clips for key in casts.get_speaker_keys(clip)}

    train_spare, train_with_questions = partition_clips("train", train_keys)
    dev_spare, dev_with_questions = partition_clips("dev", train_keys)
    test_spare, test_with_questions = partition_clips("test", test_keys)
    cross_fit = len(train_spare) < len(train_with_questions)
    dev_clips = dev_spare if dev_spare and not cross_fit else dev_spare + dev_with_questions
    seen_speakers = collect_speaker_keys(train_spare + train_with_questions + dev_clips)
    test_speakers = collect_speaker_keys(test_spare + test_with_questions) & test_keys
    return SpeakerSplit(
        train=train_spare + train_with_questions if cross_fit else train_spare,
        dev=dev_clips,
        test=test_with_questions or test_spare,
        learned=train_keys,
        tested=test_keys,
        cross_fit=cross_fit,
        has_unseen_test_cast=seen_speakers.isdisjoint(test_speakers),
    )


@dataclass(frozen=True, slots=True)
class SpeakerExample:
    """An input of the personality predictor: a speaker in `scene`, with their label `name` and person `key`."""

    scene: Scene
    name: str
    key: str

    @property
    def words(self) -> int:
        """The number of words that the speaker says in the scene."""
        return sum(len(split_words(line.text)) for line in self.scene.dialogue if line.speaker == self.name)
