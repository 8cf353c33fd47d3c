"""Match scripts to episodes, and use them to add speakers and timed behaviors to the subtitles."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from phmr.core.errors import InputError, Problem
from phmr.core.progress import show_progress
from phmr.core.text import normalize_text
from phmr.corpus.casts import select_cast
from phmr.corpus.formats.alignments import AlignedPair, compute_aligned_fraction
from phmr.corpus.formats.cues import FORMATS
from phmr.corpus.formats.episodes import EpisodeMatcher
from phmr.corpus.formats.layout import VIDEO_SUFFIXES, find_clip_name_problems, list_entries
from phmr.corpus.names import NameMatcher
from phmr.corpus.problems import format_examples, raise_errors
from phmr.corpus.records import Clip, Dataset
from phmr.importers.questions.genders import Gender, infer_genders
from phmr.importers.scripts.alignment import WordSequence
from phmr.importers.scripts.behaviors import collect_gender_evidence, extract_behaviors, extract_sentences
from phmr.importers.scripts.elements import Script, ScriptSummary
from phmr.importers.scripts.files import NotAScriptError, read_scripts
from phmr.importers.scripts.speakers import list_named_speakers, normalize_speaker_names
from phmr.importers.scripts.timing import Behaviors, align_script, build_nominal_clips

# A script that aligns with a smaller fraction of an episode's subtitles belongs to another episode.
_MIN_ALIGNED_FRACTION = 0.2
# The correct script is then searched for among this many scripts on each side of it.
_NEIGHBOR_COUNT = 12
_NOMINAL_TIMES_NOTE = "Scenes from a script alone have nominal times, which give only the order of their lines."

# Each episode's file and parsed script.
Scripts = dict[str, tuple[Path, Script]]


@dataclass
class ScriptAlignmentResult:
    """The outputs of `align_scripts` besides the dataset's lines. `people`, `genders` and `pairs` are by episode."""

    summaries: list[ScriptSummary] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    people: dict[str, NameMatcher] = field(default_factory=dict)
    genders: dict[str, Mapping[str, Gender]] = field(default_factory=dict)
    pairs: dict[str, list[AlignedPair]] = field(default_factory=dict)


def find_scripts(source: Path, dataset: Dataset, warnings: list[str], *, add_episodes: bool) -> Scripts:
    """Read the script file or directory `source`. With `add_episodes`, an unmatched script becomes a new episode."""
    if not source.exists():
        raise InputError("no such file or directory", source)
    paths = [source]
    if source.is_dir():
        media_suffixes = (*FORMATS, *VIDEO_SUFFIXES)
        paths = [path for path in list_entries(source) if path.suffix.lower() not in media_suffixes]
    matcher = EpisodeMatcher(list(dataset.clips))
    scripts: Scripts = {}
    problems: list[Problem] = []
    skip_reasons: list[str] = []
    with show_progress("Reading scripts", len(paths), "files") as progress:
        for file_count, (script, path) in enumerate(zip(read_scripts(paths), paths), 1):
            if isinstance(script, NotAScriptError):
                skip_reasons.append(str(script))
            else:
                episode = matcher.match(path) or (normalize_text(path.stem) if add_episodes else None)
                if not episode:
                    skip_reasons.append(f"{path}: matches no episode")
                elif episode in scripts:
                    message = f"{scripts[episode][0].name} is for the same episode; remove one of them"
                    problems.append(Problem(str(path), None, message))
                else:
                    scripts[episode] = (path, script)
            progress.update(file_count)
    problems += find_clip_name_problems({episode: path for episode, (path, _) in scripts.items()})
    raise_errors(problems)
    if not scripts and not source.is_dir():
        raise InputError(skip_reasons[0])
    if not scripts:
        raise InputError("; ".join(["contains no script for any episode", *skip_reasons[:3]]), source)
    for episode in scripts:
        dataset.clips.setdefault(episode, Clip(episode, episode))
    warnings += [f"Skipped {reason}." for reason in skip_reasons]
    return scripts


def align_scripts(scripts: Scripts, dataset: Dataset, warnings: list[str]) -> ScriptAlignmentResult:
    """Align each script to its episode's subtitles. Replace an episode without subtitles by its script's scenes."""
    result = ScriptAlignmentResult()
    sentences = {}
    gender_evidence = defaultdict[str | None, list[tuple[str, str]]](list)
    for episode, (path, original_script) in scripts.items():
        show = dataset.clips[episode].show
        cast = select_cast(show, dataset.characters)
        script = normalize_speaker_names(original_script, cast)
        scripts[episode] = (path, script)
        result.people[episode] = NameMatcher(list_named_speakers(script, cast))
        sentences[episode] = extract_sentences(script, result.people[episode])
        gender_evidence[show] += collect_gender_evidence(sentences[episode])
    genders_by_show = {show: infer_genders(evidence) for show, evidence in gender_evidence.items()}

    for episode, (path, script) in scripts.items():
        clip = dataset.clips[episode]
        result.genders[episode] = genders_by_show[clip.show]
        behaviors = extract_behaviors(sentences[episode], result.people[episode], result.genders[episode])
        if clip.dialogue:
            is_aligned = _try_align_clip(clip, script, behaviors, result)
            if not is_aligned:
                warnings.append(_format_mismatch_warning(path, clip, scripts))
            episode_clips = [clip] if is_aligned else []
        elif clip.behaviors:
            warnings.append(f"Skipped {path}: without subtitles, it cannot be aligned to the times of the notes.")
            continue
        else:
            episode_clips = build_nominal_clips(dataset.clips.pop(episode), script, behaviors)
            dataset.clips |= {scene.name: scene for scene in episode_clips}
            dataset.settings = dataset.settings.replace(note=_NOMINAL_TIMES_NOTE)
        summary = ScriptSummary(
            file=path.name,
            episode=episode,
            layout=script.layout,
            understood=script.parsed_fraction,
            lines=sum(bool(line.speaker) for scene in episode_clips for line in scene.dialogue),
            behaviors=sum(len(scene.behaviors) for scene in episode_clips),
            placed=compute_aligned_fraction(result.pairs[episode]) if episode in result.pairs else None,
        )
        result.summaries.append(summary)
    unscripted = [clip.name for clip in dataset.clips.values() if clip.group not in scripts]
    if unscripted:
        warnings.append(f"{len(unscripted)} episodes have no script: {format_examples(unscripted)}")
    return result


def _try_align_clip(clip: Clip, script: Script, behaviors: Behaviors, result: ScriptAlignmentResult) -> bool:
    """Add speakers and `behaviors` to `clip`. Return False, leaving `clip` unchanged, if `script` does not match it."""
    aligned = align_script(script, behaviors, clip.dialogue)
    if compute_aligned_fraction(aligned.pairs) < _MIN_ALIGNED_FRACTION:
        # Record both texts side by side, so that the alignment page shows the mismatch.
        result.pairs[clip.name] = []
        for speech, line in zip_longest(script.speeches, clip.dialogue):
            script_text = f"{speech.speaker}: {speech.text}" if speech else ""
            pair = AlignedPair(line.start if line else None, None, script_text, line.text if line else "")
            result.pairs[clip.name].append(pair)
        return False
    clip.dialogue = aligned.dialogue
    clip.behaviors += aligned.behaviors
    result.pairs[clip.name] = aligned.pairs
    result.dropped["behavior with no known time, as in a cut scene"] += aligned.untimed_count
    return True


def _format_mismatch_warning(path: Path, clip: Clip, scripts: Scripts) -> str:
    """Format a warning that the script at `path` does not match `clip`, naming a neighboring script that does."""
    subtitle_trigrams = WordSequence.from_texts([line.text for line in clip.dialogue]).index_trigrams().keys()
    episodes = list(scripts)
    first_index = max(episodes.index(clip.name) - _NEIGHBOR_COUNT, 0)
    shared_counts: dict[Path, int] = {}
    for episode in episodes[first_index : first_index + 2 * _NEIGHBOR_COUNT]:
        neighbor_path, script = scripts[episode]
        script_trigrams = WordSequence.from_texts([speech.text for speech in script.speeches]).index_trigrams().keys()
        shared_counts[neighbor_path] = len(subtitle_trigrams & script_trigrams)
    best_path = max(shared_counts, key=shared_counts.__getitem__)
    hint = "Is it for another episode, or in another language?"
    if best_path != path and shared_counts[best_path] > _MIN_ALIGNED_FRACTION * len(subtitle_trigrams):
        hint = f"They resemble {best_path.name}."
    return f"Skipped {path}: it does not match the subtitles of {clip.name}. {hint}"
