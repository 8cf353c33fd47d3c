"""Plans that use imported features: those imported manually, and those in the file that `dataset.toml` declares."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from phmr.core.errors import InputError, WorkError
from phmr.core.hashing import hash_values
from phmr.features.dataset_matching import bind_to_dataset
from phmr.features.exchange.importing import compute_import_signature, parse_recipe, read_durations
from phmr.features.plan import FORCED, ExtractionPlan, PendingClip, PendingImport, StoreChanges, find_missing_features
from phmr.features.source import VideoSource
from phmr.store.features import Catalog, FeatureStore, count_rows
from phmr.store.index import Entry, Index
from phmr.store.recipe import Recipe

# The maximum number of clips that an error message lists.
MAX_LISTED_CLIPS = 30
# With fewer rows, steps of 1.5 s and 2 s give durations too similar for the clip's text to distinguish.
_MIN_ROWS_FOR_STEP_CHECK = 10


def plan_from_imports(
    store: FeatureStore,
    videos: VideoSource,
    imports: list[Index],
    prefer: Recipe | None = None,
    changes: StoreChanges | None = None,
) -> ExtractionPlan:
    """Return a plan with no pending clips, in which each clip uses the first (newest) of `imports` that has it.

    The recipe is `prefer` if any import has it, and otherwise the newest one. The plan extends `changes`.
    """
    recipe = prefer if any(index.recipe == prefer for index in imports) else imports[0].recipe
    assert recipe
    backbones = [(part.key, part.label) for part in recipe.parts]
    plan = ExtractionPlan(backbones, recipe, modality=imports[0].modality, changes=changes or StoreChanges())
    used_imports = [index for index in imports if index.recipe == recipe]
    for index in reversed(used_imports):
        plan.sources |= {clip: index.clips[clip].source for clip in videos.clips if clip in index.clips}
        plan.notes.append(f"Features are imported from {index.origin}.")
    for index in imports:
        for clip in videos.clips:
            if clip in index.clips and clip not in plan.sources:
                message = f"{clip} was imported as {index.recipe} and other clips as {recipe}; recipes can't be mixed"
                raise InputError(f"{message}. Remove one import with `phmr features gc --forget FILE`", index.origin)

    catalog = store.load_catalog()
    incomplete_clips = list(find_missing_features(store, catalog, plan))
    if incomplete_clips:
        clip_names = ", ".join(incomplete_clips[:MAX_LISTED_CLIPS])
        raise WorkError(f"the imported features of {clip_names} are corrupt; import their file again")
    _require_consistent_step(videos, plan, catalog)
    bind_to_dataset(videos, used_imports, plan.changes)
    return plan


def _require_consistent_step(videos: VideoSource, plan: ExtractionPlan, catalog: Catalog) -> None:
    """Raise `InputError` if HERO features that were imported at 1.5 s per row fit most clips' text only at 2 s.

    HERO's files use either step and don't record which. Rows of 2 s that are read as 1.5 s leak the masked span.
    """
    key, label = plan.backbones[0]
    if not (videos.dataset and plan.recipe and plan.recipe.step == 1.5 and label.startswith("imported hero")):
        return
    mismatch_count = 0
    for name, source in plan.sources.items():
        clip = videos.dataset.clips[name]
        row_count = count_rows(catalog.get_chain(source, key))
        text_end = max((line.end for line in (*clip.dialogue, *clip.behaviors)), default=0)
        if row_count >= _MIN_ROWS_FOR_STEP_CHECK and 1.75 * row_count < text_end <= 2 * (row_count + 1):
            mismatch_count += 1
    if 2 * mismatch_count > len(plan.sources):
        message = f"the text of {mismatch_count} clips exceeds their features at 1.5 s per row, but fits them at 2 s"
        raise InputError(f"{message}; add @2 to the name of their recipe, as in hero@2", videos.features or videos.path)


def plan_from_declared_file(
    store: FeatureStore, videos: VideoSource, indexes: list[Index], *, is_forced: bool
) -> ExtractionPlan:
    """Plan the features in `videos.features`, the file that `dataset.toml` declares.

    An import is pending if the file is new or changed, its durations changed, or its stored features are corrupt.
    """
    assert videos.features
    path = videos.features.resolve()
    recipe = parse_recipe(videos.feature_recipe, path) if videos.feature_recipe else None
    durations_path = videos.path / "durations.csv"
    durations = read_durations(durations_path) if durations_path.exists() else {}
    index = next((index for index in indexes if index.kind == "imported" and index.origin == str(path)), None)

    reason = "not imported yet"
    if index:
        has_new_durations = _has_new_durations(index, durations, durations_path)
        has_skipped_clips = any(clip in videos.clips for clip in index.skipped)
        if not path.exists():
            if has_skipped_clips or (has_new_durations and index.durations):
                raise InputError("is missing, but must be imported again for this dataset's clips and durations", path)
            return plan_from_imports(store, videos, [index])
        is_outdated = is_forced or has_new_durations or has_skipped_clips
        if not is_outdated and index.stamp == compute_import_signature([path], recipe):
            with suppress(WorkError):  # Corrupt features are imported again.
                return plan_from_imports(store, videos, [index])
        if is_forced:
            reason = FORCED
        elif has_new_durations:
            reason = "the durations changed"
        else:
            reason = "to be imported again"
    return ExtractionPlan(
        pending=[PendingClip(clip, str(path), Entry(""), reason) for clip in videos.clips],
        changes=StoreChanges(pending_import=PendingImport(videos, path, recipe, durations)),
    )


def _has_new_durations(index: Index, durations: Mapping[str, float], durations_path: Path) -> bool:
    """Return whether `durations`, read from `durations_path`, supersede those that `index` was imported with."""
    if not durations:
        return False
    if index.durations:
        return index.durations != hash_values(durations)
    # A manual import records no hash, so the table applies only if it is newer than the import.
    return durations_path.stat().st_ctime > index.written
