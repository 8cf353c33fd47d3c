"""The commands that maintain the feature store."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from phmr.cli.options import DEFAULTS, CommonOptions
from phmr.cli.output import Output, format_list, format_table
from phmr.core.control_characters import mask_control_characters

features_app = App(name="features", help="List, verify, garbage-collect, import and export stored features.")


@features_app.command(name="list")
def list_features(*, common: CommonOptions = DEFAULTS) -> None:
    """List the stored features by clip and backbone."""
    from phmr.store import maintenance

    listings = maintenance.list_features(common.open_workspace().open_store())
    rows = []
    for listing in listings:
        status = ""
        if not listing.in_use:
            status = "unused"
        elif not listing.complete:
            status = "partial"
        rows.append([listing.clip, listing.backbone, listing.rows, listing.width, listing.precision, status])
    table = format_table(["Clip", "Backbone", "Rows", "Width", "Precision", ""], rows)
    Output.print_result({"features": listings}, table or "The store is empty.")


@features_app.command(name="verify")
def verify_checksums(*, common: CommonOptions = DEFAULTS) -> int:
    """Verify the checksums of features, cached results, checkpoints and models."""
    from phmr.stages.upkeep import verify

    corrupt_items = verify(common.open_workspace())
    message = "All checksums are valid."
    if corrupt_items:
        message = "These are corrupt. The next run recomputes those that it needs."
    Output.print_result({"damaged": corrupt_items}, format_list(corrupt_items), message)
    return 1 if corrupt_items else 0


def _confirm_removal() -> bool:
    print("Remove these? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@features_app.command(name="gc")
def collect_garbage(
    *, yes: bool = False, forget: list[Path] | None = None, orphans: bool = False, common: CommonOptions = DEFAULTS
) -> None:
    """Remove features that no known dataset or running job uses, and files of killed jobs, after confirmation.

    Parameters
    ----------
    yes
        Skip the confirmation.
    forget
        Dataset, video directory or imported file whose features are no longer needed. May be repeated.
    orphans
        Also remove the features of clips that no dataset or import lists any more. They may be the only copy.
    """
    from phmr.corpus.problems import format_examples
    from phmr.stages.upkeep import find_unused

    plan = find_unused(common.open_workspace(), forget or (), orphans)
    unused_names = plan.names
    is_removed = False
    removed_bytes = 0
    message = "Nothing to remove."
    if unused_names:
        listing = f"Unused, {plan.size / 1e6:.1f} MB:\n{format_list(unused_names)}"
        print(mask_control_characters(listing), file=sys.stderr)
        is_removed = yes or _confirm_removal()
        message = "Nothing was removed; pass --yes to remove them."
    if is_removed:
        removed_bytes = plan.remove()
        message = f"Removed {removed_bytes / 1e6:.1f} MB."

    blocks = [message]
    retained_clips = plan.garbage.retained_clips
    if retained_clips:
        examples = format_examples(retained_clips)
        blocks.append(f"Retained, though no dataset or import lists them; --orphans removes them: {examples}")
    if plan.garbage.is_blocked:
        blocks.append("No features are removed while an index or a manifest is corrupt; see `phmr features verify`.")
    result = {"unused": unused_names, "removed": is_removed, "bytes": removed_bytes, "retained": retained_clips}
    Output.print_result(result, *blocks)


@features_app.command(name="import")
def import_feature_files(
    file: Path,
    *more: Path,
    recipe: str | None = None,
    durations: Path | None = None,
    modality: str = "video",
    common: CommonOptions = DEFAULTS,
) -> None:
    """Import an HDF5 file, an npz file or a directory of them. Datasets look the features up by clip name.

    Parameters
    ----------
    more
        Second directory, with another backbone's features of the same clips. HERO's output directory implies both.
    recipe
        How the features were extracted: hero, hero-2d, hero-3d, tvqa or a TOML file. hero@2 is hero at 2 seconds per
        row. Not needed for phmr's exports, or for npz files with `times`.
    durations
        Clip durations, for resampled features: a table of clip and duration, or TVR's tvr_video2dur_idx.json.
    modality
        Modality of the features: video, for a dataset without videos, or a custom name to list in `modalities`.
    """
    from phmr.features.exchange.importing import import_features, parse_recipe, read_durations

    declared_recipe = parse_recipe(recipe, file, *more) if recipe else None
    clip_durations = read_durations(durations) if durations else None
    store = common.open_workspace().open_store()
    index = import_features(store, file, declared_recipe, clip_durations, extra_paths=more, modality=modality)
    assert index.recipe
    timing = f"at {index.recipe.step:.3g} s per row" if recipe else "with their stored timestamps"
    Output.print_result(
        {"clips": len(index.clips), "recipe": str(index.recipe), "step": index.recipe.step, "modality": modality},
        f"Imported {modality} features of {len(index.clips):,} clips, width {index.recipe.width:,}, {timing}.",
    )


@features_app.command(name="export")
def export_features(
    *,
    format: Literal["hdf5", "npz", "hero"],
    out: Path,
    source: Annotated[Path | None, Parameter(name="--from")] = None,
    overwrite: bool = False,
    modality: str = "video",
    common: CommonOptions = DEFAULTS,
) -> None:
    """Export the stored features as one HDF5 file, a directory of npz files, or HERO's two npz directories.

    Parameters
    ----------
    source
        Export only the features of this dataset, video directory or imported file.
    overwrite
        Replace the HDF5 file if it exists.
    modality
        Modality to export.
    """
    from phmr.stages.upkeep import export

    summary = export(common.open_workspace(), format, out, source, overwrite, modality)
    Output.print_result(
        summary,
        f"Exported {summary.clips:,} clips of {summary.recipe}, at {summary.step:.3g} s per row: {summary.out}",
        f"Skipped clips with incomplete features: {', '.join(summary.left_out)}" if summary.left_out else "",
    )
