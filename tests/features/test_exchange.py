import json
import os
import subprocess

import h5py
import numpy as np
import pytest

from phmr.core.errors import InputError
from phmr.features.exchange.importing import parse_recipe, read_durations, require_durations
from phmr.features.planning import apply_plan, plan_extraction
from phmr.features.source import resolve_video_source
from phmr.stages.demo import make_show
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import iter_clip_features

from fixtures import PHMR_EXECUTABLE, write_rows


@pytest.fixture
def workspace(tmp_path):
    return Workspace.open(tmp_path / "workspace")


@pytest.fixture
def dataset_directory(tmp_path):
    make_show(tmp_path / "show", episodes=2, video=False)
    return tmp_path / "show"


def plan_features(workspace, directory):
    return apply_plan(workspace, plan_extraction(workspace, resolve_video_source([directory])))


def collect_features(workspace, directory):
    plan = plan_features(workspace, directory)
    return plan.collect_features(workspace.open_store().load_catalog())


def declare_features(directory, path, recipe):
    recipe_line = f'feature_recipe = "{recipe}"' if recipe else ""
    (directory / "dataset.toml").write_text(f'features = "{path}"\n{recipe_line}')


def write_hero_features(directory, row_counts):
    """Write random features in HERO's layout, and return them concatenated, by clip.

    `row_counts` maps each clip to its numbers of 2D and 3D rows. A count of 0 writes no file.
    """
    rng = np.random.default_rng(0)
    expected_values = {}
    for clip, counts in row_counts.items():
        arrays = [rng.random(shape).astype(np.float16) for shape in zip(counts, (2048, 2304))]
        expected_values[clip] = np.hstack([array[: min(counts)] for array in arrays])
        for name, array in zip(("resnet_features", "slowfast_features"), arrays):
            (directory / name).mkdir(parents=True, exist_ok=True)
            if len(array):
                np.savez(directory / name / f"{clip}.npz", features=array)
    return expected_values


@pytest.fixture
def tvqa_features(tmp_path):
    with h5py.File(tmp_path / "tvqa.h5", "w") as file:
        for clip, rows in {"ep00": 300, "ep01": 27, "unused": 300}.items():
            file[clip] = np.ones((rows, 2048), np.float16)
    return tmp_path / "tvqa.h5"


@pytest.mark.parametrize(
    "subdirectories", [[""], ["slowfast_features", "resnet_features"]], ids=["output directory", "both"]
)
def test_hero_layout_round_trips_through_import_and_export(
    phmr, workspace, dataset_directory, tmp_path, subdirectories
):
    expected_values = write_hero_features(tmp_path / "hero", {"ep00": (4, 5), "ep01": (5, 4)})
    paths = [tmp_path / "hero" / name for name in subdirectories]
    assert "hero@2" in phmr("features", "import", *paths, "--recipe=hero", status=2).err
    phmr("features", "import", *paths, "--recipe=hero@2")
    features = collect_features(workspace, dataset_directory)
    assert features.get_times("ep00").tolist() == [[0, 2], [2, 4], [4, 6], [6, 8]]
    np.testing.assert_equal(dict(iter_clip_features(workspace.open_store(), features)), expected_values)

    assert phmr("features", "export", "--format=hero", "--out", tmp_path / "out").json["step"] == 2
    np.testing.assert_equal(
        np.load(tmp_path / "out/resnet_features/ep01.npz")["features"], expected_values["ep01"][:, :2048]
    )
    np.testing.assert_equal(
        np.load(tmp_path / "out/slowfast_features/ep01.npz")["features"], expected_values["ep01"][:, 2048:]
    )
    assert "covers 2 s" in phmr("features", "import", tmp_path / "out", "--recipe=hero@1.5", status=2).err
    phmr("features", "import", tmp_path / "out")
    assert collect_features(workspace, dataset_directory) == features


@pytest.mark.parametrize(
    ("counts", "expected_message"), [((8, 6), "6 rows in one directory and 8"), ((4, 0), "is missing from")]
)
def test_import_reports_each_clip_with_inconsistent_directories(phmr, tmp_path, counts, expected_message):
    write_hero_features(tmp_path / "hero", {"valid": (4, 4), "invalid": counts})
    result = phmr("features", "import", tmp_path / "hero", "--recipe=hero@2", status=2)
    assert [problem["cause"][:8] for problem in result.json["problems"]] == ["invalid:"]
    assert expected_message in result.err


def test_concatenated_hero_features_use_default_step_and_stable_key(phmr, workspace, dataset_directory, tmp_path):
    (tmp_path / "concatenated").mkdir()
    np.savez(tmp_path / "concatenated/ep00.npz", features=np.ones((6, 4352)))
    assert phmr("features", "import", tmp_path / "concatenated", "--recipe=hero").json["step"] == 1.5
    assert collect_features(workspace, dataset_directory).compute_key() == "d62bd65d6a45a31254d35698e79bcb60"
    assert parse_recipe("hero@1.5") == parse_recipe("hero")


@pytest.mark.parametrize("name", ["hero@", "hero@0", "hero@nan", "hero@two"])
def test_recipe_step_must_be_a_positive_number(name):
    with pytest.raises(InputError, match="step"):
        parse_recipe(name)


def test_recipe_with_too_short_a_step_is_detected(workspace, dataset_directory, tmp_path):
    write_hero_features(tmp_path / "hero", {"ep00": (30, 30), "ep01": (30, 30)})
    write_rows(
        dataset_directory / "dialogue.jsonl",
        [{"clip": f"ep0{n}", "start": 55, "end": 58, "text": "Bye."} for n in (0, 1)],
    )
    declare_features(dataset_directory, tmp_path / "hero/resnet_features", "hero-2d")
    with pytest.raises(InputError, match="fits them at 2 s"):
        collect_features(workspace, dataset_directory)
    declare_features(dataset_directory, tmp_path / "hero", "hero@2")
    assert collect_features(workspace, dataset_directory).get_times("ep01")[-1].tolist() == [58, 60]


def test_tvr_durations_are_parsed_and_required_only_for_used_clips(tvqa_features, tmp_path):
    (tmp_path / "tvr.json").write_text(json.dumps({"train": {"ep00": [150.5, 0]}, "val": {"ep01": [9, 1]}}))
    durations = read_durations(tmp_path / "tvr.json")
    recipe = parse_recipe("tvqa")
    assert durations == {"ep00": 150.5, "ep01": 9}
    require_durations(tvqa_features, recipe, durations, {"ep00", "ep01"})
    with pytest.raises(InputError, match=r"\(unused\); give `durations`"):
        require_durations(tvqa_features, recipe, durations, {"ep00", "unused"})


@pytest.mark.parametrize(("recipe", "expected_hint"), [("tvqa", r"ep00: .*durations\.csv$"), (None, "feature_recipe")])
def test_errors_for_declared_features_refer_to_dataset_files(
    workspace, dataset_directory, tvqa_features, recipe, expected_hint
):
    declare_features(dataset_directory, tvqa_features, recipe)
    with pytest.raises(InputError, match=expected_hint) as raised:
        collect_features(workspace, dataset_directory)
    assert " --" not in str(raised.value)


def test_most_recent_duration_determines_row_times(phmr, workspace, dataset_directory, tvqa_features, tmp_path):
    declare_features(dataset_directory, tvqa_features, "tvqa")
    for seconds in (150, 120):
        (dataset_directory / "durations.csv").write_text(f"clip,duration\nep00,{seconds}\n")
        assert collect_features(workspace, dataset_directory).get_times("ep00")[-1, 1] == seconds
    assert not plan_features(workspace, dataset_directory).imported_now

    (tmp_path / "custom.csv").write_text("clip,duration\nep00,180\nunused,200\n")
    phmr("features", "import", tvqa_features, "--recipe=tvqa", "--durations", tmp_path / "custom.csv")
    assert collect_features(workspace, dataset_directory).get_times("ep00")[-1, 1] == 180
    (dataset_directory / "durations.csv").write_text("clip,duration\nep00,210\n")
    assert collect_features(workspace, dataset_directory).get_times("ep00")[-1, 1] == 210

    tvqa_features.unlink()
    assert collect_features(workspace, dataset_directory).get_times("ep00")[-1, 1] == 210
    (dataset_directory / "durations.csv").write_text("clip,duration\nep00,240\n")
    with pytest.raises(InputError, match="is missing"):
        collect_features(workspace, dataset_directory)


def test_skipped_clip_is_validated_when_the_dataset_needs_it(workspace, dataset_directory, tvqa_features):
    declare_features(dataset_directory, tvqa_features, "tvqa")
    (dataset_directory / "durations.csv").write_text("clip,duration\nep00,150\n")
    assert set(collect_features(workspace, dataset_directory).clips) == {"ep00", "ep01"}
    write_rows(dataset_directory / "dialogue.jsonl", [{"clip": "unused", "start": 1, "end": 2, "text": "Hello."}])
    (dataset_directory / "clips.csv").unlink()
    with pytest.raises(InputError, match="unused: was resampled"):
        collect_features(workspace, dataset_directory)


def test_declared_features_are_imported_again_when_forced(workspace, dataset_directory, tmp_path):
    write_hero_features(tmp_path / "hero", {"ep00": (4, 4)})
    declare_features(dataset_directory, tmp_path / "hero", "hero@2")
    collect_features(workspace, dataset_directory)
    forced_workspace = Workspace.open(workspace.root, overrides=["force=features"])
    assert plan_features(workspace, dataset_directory).imported_now is False
    assert plan_features(forced_workspace, dataset_directory).imported_now is True


def run_on_small_disk(directory, *command):
    """Run `command` with a private 300 KB tmpfs mounted at `directory`, then print the files that it contains."""
    directory.mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o size=300k small "$0" || exit 77; "$@"; status=$?; find "$0" -type f; exit $status'
    try:
        process = subprocess.run(
            ["unshare", "-rm", "sh", "-c", script, directory, *command], capture_output=True, text=True
        )
    except FileNotFoundError:
        pytest.skip("needs unshare")
    if process.returncode == 77 or process.stderr.startswith("unshare:"):
        pytest.skip("needs the right to mount a tmpfs")
    return process


@pytest.mark.parametrize("kind", ["hdf5", "npz", "import"])
def test_full_disk_prints_one_error_line_and_leaves_no_partial_files(phmr, workspace, tmp_path, kind):
    write_hero_features(tmp_path / "hero", {f"ep{number}": (4, 4) for number in range(20)})
    import_arguments = ["features", "import", tmp_path / "hero", "--recipe=hero@2"]
    disk = tmp_path / "disk"
    phmr(*import_arguments)
    export_arguments = ["features", "export", f"--format={kind}", "--out", disk / "out", "--workspace", workspace.root]
    process = run_on_small_disk(
        disk, PHMR_EXECUTABLE, *([*import_arguments, "--workspace", disk] if kind == "import" else export_arguments)
    )
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1), process.stderr
    assert "No space left" in process.stderr
    assert set(map(os.path.basename, process.stdout.split())) <= {"format.json", "gc"}
