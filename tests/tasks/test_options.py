import signal

import pytest

from phmr.tasks.server.connection import use_server
from phmr.tasks.server.home import PrefectHome


@pytest.mark.parametrize("kind", ["ctrl-c", "sigterm"])
def test_interrupt_during_task_run_creation_is_reraised(server, tmp_path, monkeypatch, kind):
    with use_server(server.url, PrefectHome(tmp_path), server):
        from prefect import task
        from prefect.exceptions import TerminationSignal

        from phmr.tasks.options import TASK_OPTIONS, reraise_interrupts

        interrupt = KeyboardInterrupt() if kind == "ctrl-c" else TerminationSignal(signal.SIGTERM)

        def raise_interrupt(**_):
            raise interrupt

        monkeypatch.setattr("prefect.task_engine._create_task_run_locally", raise_interrupt)
        with pytest.raises(type(interrupt)), reraise_interrupts():
            task(lambda: None, name="no-op", **TASK_OPTIONS)()
