"""The dataset audit: finds leaks and mistakes that pass validation but make results misleading."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from phmr.core.errors import Problem
from phmr.core.settings import FrozenModel
from phmr.core.text import format_count
from phmr.corpus.casts import CastIndex
from phmr.corpus.clip_names import infer_episode
from phmr.corpus.problems import create_finding, format_examples
from phmr.corpus.records import Dataset, Question, Split
from phmr.evaluation.language import find_non_english_text
from phmr.evaluation.leaks import Leak, find_leaks
from phmr.evaluation.shortcuts import find_shortcuts
from phmr.features.runtime import Runtime
from phmr.features.video_summaries import VideoSummary, load_thumbnails, open_thumbnail_store

# An annotation may end this long after its video without a finding.
_END_TOLERANCE_SECONDS = 1.5
# A speaker is frequent with at least this fraction of all lines, and at least this many lines.
_FREQUENT_SPEAKER_FRACTION = 0.02
_FREQUENT_SPEAKER_MIN_LINES = 10


class FoldLeaks(FrozenModel):
    """The dev and test questions and groups of one fold that a leak affects, each with that leak's kind."""

    questions: dict[str, str]
    groups: dict[str, str]

    def select_questions(self, dataset: Dataset, split: Split) -> list[Question]:
        """Select the labelled questions of `split` that metrics are computed on: the unaffected ones, if any."""
        questions = dataset.labelled(split)
        return [question for question in questions if question.id not in self.questions] or questions

    def list_kinds(self, dataset: Dataset, split: Split) -> list[str]:
        """List the kind of leak of each affected question of `split` or, with no questions, of each affected group."""
        if dataset.questions:
            question_ids = [question.id for question in dataset.labelled(split)]
            return [self.questions[question_id] for question_id in question_ids if question_id in self.questions]
        groups = {clip.group for clip in dataset.clips.values() if clip.split == split}
        return [kind for group, kind in self.groups.items() if group in groups]


class Audit(FrozenModel):
    """A dataset's `findings`, each fold's `leaks`, and `notes` on the consequences of those."""

    findings: list[Problem]
    leaks: list[FoldLeaks]
    notes: list[str]


def audit_dataset(
    runtime: Runtime, folds: Sequence[Dataset], videos: Mapping[str, VideoSummary], findings: Sequence[Problem] = ()
) -> Audit:
    """Audit a dataset. `check`, `run`, `study` and `retrain` all call this function.

    Each of `folds` is the dataset with one fold's splits. `videos` is keyed by clip name. `findings` are those from
    reading the dataset, and are included in the result.
    """
    dataset = folds[0]
    sources = {clip: video.source for clip, video in videos.items()}
    stored = load_thumbnails(open_thumbnail_store(runtime), set(sources.values()))
    thumbnails = {clip: stored[source][1] for clip, source in sources.items() if source in stored}
    durations = {clip: video.duration or stored[video.source][0] for clip, video in videos.items()}
    labelled_questions = [question for question in dataset.questions if question.answer is not None]
    all_findings = list(findings)
    if labelled_questions:
        all_findings += find_shortcuts(dataset, labelled_questions)
    fold_leaks = []
    for fold in folds:
        leaks = list(find_leaks(fold, sources, thumbnails))
        all_findings += find_identical_videos(fold, sources)
        all_findings += [leak.finding for leak in leaks]
        all_findings += _find_divided_episodes(fold)
        fold_leaks.append(_collect_fold_leaks(fold, leaks))
    all_findings += _check_timestamps(dataset, durations)
    all_findings += _check_speakers(dataset)
    all_findings += _find_absent_characters(dataset)
    all_findings += find_non_english_text(dataset)
    notes = list(_describe_consequences(folds, fold_leaks))
    return Audit(findings=list(dict.fromkeys(all_findings)), leaks=fold_leaks, notes=notes)


def _collect_fold_leaks(fold: Dataset, leaks: Sequence[Leak]) -> FoldLeaks:
    """Map each dev or test question and group of `fold` to the kind of the last of `leaks` that affects it."""
    evaluated_ids = {question.id for question in (*fold.labelled("dev"), *fold.labelled("test"))}
    evaluated_groups = {clip.group for clip in fold.clips.values() if clip.split != "train"}
    kind_by_question = {}
    kind_by_group = {}
    for leak in leaks:
        for question_id in leak.question_ids:
            if question_id in evaluated_ids:
                kind_by_question[question_id] = leak.finding.kind
        for group in sorted(evaluated_groups.intersection(leak.groups)):
            kind_by_group[group] = leak.finding.kind
    return FoldLeaks(questions=kind_by_question, groups=kind_by_group)


def _describe_consequences(folds: Sequence[Dataset], fold_leaks: Sequence[FoldLeaks]) -> Iterator[str]:
    """Yield a note on how leaks affect the test metrics, and one on how they affect promotion."""
    unit = "question" if folds[0].questions else "group"
    test_count = sum(len(leaks.list_kinds(fold, "test")) for fold, leaks in zip(folds, fold_leaks))
    if test_count:
        summary = f"Leaks affect {format_count(test_count, f'test {unit}')}"
        yield f"{summary}. Test figures exclude them; if that leaves none, no verdict is given."
    dev_count = len(fold_leaks[0].list_kinds(folds[0], "dev"))
    if dev_count:
        yield f"Leaks affect {format_count(dev_count, f'dev {unit}')}, so `phmr retrain` promotes no model."


def _find_divided_episodes(dataset: Dataset) -> Iterator[Problem]:
    """Find episodes whose clips are in more than one split."""
    splits_by_episode = defaultdict[str, set[str | None]](set)
    for name, clip in dataset.clips.items():
        splits_by_episode[infer_episode(name)].add(clip.split)
    episodes = [episode for episode, splits in splits_by_episode.items() if len(splits) > 1]
    if episodes:
        subject = format_count(len(episodes), "episode has", "episodes have")
        message = f"{subject} clips in two splits; give each one group: {format_examples(episodes)}"
        yield create_finding("episode-in-two-splits", "clips", message)


def find_identical_videos(dataset: Dataset, sources: Mapping[str, str]) -> list[Problem]:
    """Return an error for each clip whose content hash in `sources` equals that of a clip in another split."""
    first_name_by_source: dict[str, str] = {}
    problems = []
    for name, source in sorted(sources.items()):
        first = dataset.clips[first_name_by_source.setdefault(source, name)]
        clip = dataset.clips[name]
        if first.split != clip.split:
            pair = f"{first.name} ({first.split}) and {clip.name} ({clip.split})"
            message = f"{pair} are the same video; give them one group"
            problems.append(Problem("videos", None, message, kind="video-in-two-splits"))
    return problems


def _has_wrong_time_unit(last_end: float, row_count: int, clip_seconds: float) -> bool:
    """Return whether a table's `last_end` is far too large (milliseconds, frames) or far too small (minutes)."""
    is_too_large = last_end > 20 * clip_seconds + 60
    is_too_small = row_count >= 5 and clip_seconds > 300 and last_end < clip_seconds / 50
    return is_too_large or is_too_small


def _check_timestamps(dataset: Dataset, durations: Mapping[str, float]) -> Iterator[Problem]:
    """Find tables whose times exceed the clips' `durations`, or appear not to be in seconds."""
    question_ends = defaultdict[str, list[tuple[float, str]]](list)
    for question in dataset.questions:
        question_ends[question.clip].append((question.end, f"question {question.id}"))
    overruns = defaultdict[str, list[str]](list)
    unit_errors = defaultdict[str, list[str]](list)
    for clip in dataset.clips.values():
        ends_by_table = {
            "dialogue": [(line.end, "a line") for line in clip.dialogue],
            "behaviors": [(line.end, "a line") for line in clip.behaviors],
            "questions": question_ends[clip.name],
        }
        duration = durations.get(clip.name)
        dialogue_end = max((line.end for line in clip.dialogue), default=0)
        for table, ends in ends_by_table.items():
            last_end, row_label = max(ends, default=(0, ""))
            # Without a video, the dialogue is the reference for the other tables.
            clip_seconds = duration or (dialogue_end if table != "dialogue" else 0)
            if clip_seconds and _has_wrong_time_unit(last_end, len(ends), clip_seconds):
                unit_errors[table].append(f"{clip.name} (ends at {last_end:g} s of {clip_seconds:g} s)")
            if duration and last_end > duration + _END_TOLERANCE_SECONDS:
                example = f"{row_label} of {clip.name} ends at {last_end:g} s and the video at {duration:.1f} s"
                overruns[table].append(example)
    for table, examples in overruns.items():
        message = f"times exceed the video's duration in {len(examples)} clips: {format_examples(examples)}"
        yield create_finding("past-the-end", table, message)
    for table, examples in unit_errors.items():
        yield create_finding("time-unit", table, f"times appear not to be in seconds: {format_examples(examples)}")


def _check_speakers(dataset: Dataset) -> Iterator[Problem]:
    """Find dialogue that has no speakers, and frequent speakers that have no personality type."""
    casts = CastIndex.from_dataset(dataset)
    line_counts = Counter(
        casts.get_person_key(clip.name, line.speaker) for clip in dataset.clips.values() for line in clip.dialogue
    )
    if set(line_counts) == {None}:
        message = "no utterance has a speaker, so types can't be predicted and each cast has only the mentioned people"
        yield create_finding("no-speakers", "dialogue", message)
    types = dataset.types()
    min_line_count = max(_FREQUENT_SPEAKER_MIN_LINES, _FREQUENT_SPEAKER_FRACTION * line_counts.total())
    untyped_speakers = []
    for speaker, line_count in line_counts.most_common():
        if speaker and line_count >= min_line_count and speaker not in types:
            untyped_speakers.append(f"{speaker} ({line_count} lines)")
    if untyped_speakers:
        message = f"frequent speakers have no type: {format_examples(untyped_speakers)}"
        yield create_finding("untyped-speaker", "characters", message)


def _find_absent_characters(dataset: Dataset) -> Iterator[Problem]:
    """Find listed characters who never speak and are never mentioned, which suggests a typo or a wrong encoding."""
    clips = dataset.clips.values()
    casts = CastIndex.from_dataset(dataset)
    active_keys = {key for clip in clips for key in casts.get_speaker_keys(clip)}
    active_keys |= {casts.find_character(question.clip, question.person) for question in dataset.questions}
    imported_shows = {None, *(clip.show for clip in clips)}
    candidates = [
        character
        for character in dataset.characters
        if character.key not in active_keys and character.show in imported_shows
    ]
    if not candidates:
        return
    texts = [(clip.name, line.text) for clip in clips for line in (*clip.dialogue, *clip.behaviors)]
    texts += [(question.clip, option) for question in dataset.questions for option in question.options]
    candidate_shows = {character.show for character in candidates}
    mentioned_keys = set()
    for clip_name, text in texts:
        if None in candidate_shows or casts.get_show(clip_name) in candidate_shows:
            mentioned_keys.update(casts.get_name_matcher(clip_name).find_all(text))
    absent_keys = [character.key for character in candidates if character.key not in mentioned_keys]
    if absent_keys:
        message = f"{len(absent_keys)} listed characters appear nowhere; check their spelling"
        yield create_finding("absent-character", "characters", f"{message}: {format_examples(absent_keys)}")
