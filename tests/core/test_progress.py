import time

import pytest

from phmr.core.progress import map_clips_in_threads, print_status, show_progress


def test_futures_are_yielded_in_input_order_with_results_or_errors():
    def process_clip(clip):
        time.sleep(0.05 * (clip == "1"))
        return int(clip)

    with map_clips_in_threads("Counting", process_clip, ["1", "two", "3"], 3) as futures:
        outcomes = [
            (clip, type(future.exception()) if future.exception() else future.result()) for clip, future in futures
        ]
    assert outcomes == [("1", 1), ("two", ValueError), ("3", 3)]


def test_interrupt_cancels_pending_clips():
    started_clips = []

    def process_clip(clip):
        started_clips.append(clip)
        time.sleep(0.05)

    with (
        pytest.raises(KeyboardInterrupt),
        map_clips_in_threads("Waiting", process_clip, [*map(str, range(200))], 1) as futures,
    ):
        next(futures)
        raise KeyboardInterrupt
    assert len(started_clips) < 100


def test_control_characters_never_reach_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    print_status("Reading \x1b]0;title\x07")
    with show_progress("Clip \x1b]0;title\x07", 1, "clips") as progress:
        progress.update(1)
    stderr = capsys.readouterr().err
    assert "Reading ?]0;title?" in stderr and "Clip ?]0;title?" in stderr
