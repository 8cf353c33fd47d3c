"""The child process of one scheduled flow run. Its arguments are the run's ID and the PID of its parent.

It exits when the parent does.
"""

import runpy
import sys

from phmr.core.processes import exit_with_parent

# The delay between SIGTERM and SIGKILL, in which completed features are committed.
GRACE_SECONDS = 3

if __name__ == "__main__":
    exit_with_parent(int(sys.argv.pop()), GRACE_SECONDS)
    from phmr.tasks.server.connection import silence_prefect_logs

    with silence_prefect_logs():
        runpy.run_module("prefect.engine", run_name="__main__")
