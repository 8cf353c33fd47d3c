import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from fixtures import have_all_exited, wait_until

READ_SCRIPTS = """
import pathlib, time
from phmr.importers.scripts import files
files._WORTH_WORKERS = 0
scripts = files.read_scripts(sorted(pathlib.Path().glob("*.txt")))
next(scripts)
pathlib.Path("started").touch()
time.sleep(100)
"""
DECODE = """
import ffmpeg
from phmr.features.video import ffmpeg_pipe
ffmpeg_pipe.get_ffmpeg_version = lambda *_: None
next(ffmpeg_pipe.iter_piped_frames(ffmpeg.input("a.mp4"), 8, 8, 1))
"""
RENDER_DEMO = """
import pathlib
from phmr.stages import demo
demo.require_ffmpeg = lambda: None
demo.make_show(pathlib.Path("show"), episodes=1)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("program", [READ_SCRIPTS, DECODE, RENDER_DEMO], ids=["scripts", "decode", "demo"])
def test_child_processes_end_with_their_parent(tmp_path, program, signal_number):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("Al: Hello.\nBo: Hi.\n" * 5)
    (tmp_path / "ffmpeg").write_text("#!/bin/sh\ntouch started\nexec sleep 100\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=environment) as parent:
        wait_until(lambda: (tmp_path / "started").exists() or parent.poll() is not None)
        assert parent.poll() is None
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal_number)
    try:
        wait_until(lambda: have_all_exited(children), 30)
    finally:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
