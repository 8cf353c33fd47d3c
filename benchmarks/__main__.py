"""Runs benchmarks by name. Each takes a temporary directory for its inputs, and yields lines of results."""

import tempfile
from pathlib import Path

import cyclopts

from . import commands, extraction, large_inputs, memory, precision, real_datasets, scaling, training

DEFAULT_BENCHMARKS = {
    "commands": commands.time_commands,
    "short-clips": extraction.time_short_clips,
    "extraction": extraction.compare_with_hero,
    "training": training.compare_with_baseline_loop,
    "study": real_datasets.time_bbt_study,
    "films": real_datasets.measure_film_scaling,
}
OPTIONAL_BENCHMARKS = {
    "extraction-avx2": extraction.compare_with_hero_on_avx2,
    "shapes": extraction.time_input_formats,
    "precision": precision.compare_precisions,
    "rerun": scaling.time_cached_run_and_loading,
    "tenfold": scaling.measure_tenfold_scaling,
    "memory": memory.measure_extraction_memory,
    "beyond-memory": memory.time_out_of_core_training,
    "large-videos": large_inputs.time_large_videos,
    "many-clips": large_inputs.time_many_clips,
    "long-script": large_inputs.time_long_script,
    "many-questions": large_inputs.time_many_questions,
    "extraction-gpu": extraction.time_gpu_extraction,
    "study-gpu": training.time_full_study,
}


def main(*rows: str) -> None:
    """Run the benchmarks named in `rows`, or else the default ones. docs/performance.md lists all names."""
    benchmarks = DEFAULT_BENCHMARKS | OPTIONAL_BENCHMARKS
    for name in rows or DEFAULT_BENCHMARKS:
        with tempfile.TemporaryDirectory() as temp_directory:
            for line in benchmarks[name](Path(temp_directory)):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
