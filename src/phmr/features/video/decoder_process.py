"""Runs generators in a subprocess, so that a decoder that crashes or hangs doesn't affect its caller."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from phmr.core.processes import exit_with_parent

type _Status = Literal["item", "done", "decoder_error", "unexpected_error"]


class DecoderError(Exception):
    """A decoder rejected its input, crashed or timed out. Another decoder may succeed."""


class DecoderProcess:
    """A subprocess that starts on first use and runs one generator at a time. `timeout` is in seconds per item."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def run[Item](self, generator: Callable[..., Generator[Item]], *arguments: object) -> Generator[Item]:
        """Yield the items of `generator(*arguments)`. The generator, its arguments and its items must be picklable.

        Raise `DecoderError` if the generator does, or if the subprocess exits or times out. Any other exception in
        the generator is a bug, and is raised as `RuntimeError` with its traceback.
        """
        if not self._process:
            self._start()
        status: _Status = "item"
        try:
            self._socket.sendall(pickle.dumps((generator, arguments)))
            status, payload = pickle.load(self._responses)
            while status == "item":
                yield payload
                status, payload = pickle.load(self._responses)
        except TimeoutError:
            raise DecoderError(f"the decoder process timed out after {self._timeout:g} s") from None
        except OSError, EOFError, pickle.UnpicklingError:
            raise DecoderError("the decoder process exited unexpectedly") from None
        finally:
            if status == "item":  # The generator is unfinished, so the subprocess can't serve another.
                self.close()
        if status == "decoder_error":
            raise DecoderError(payload)
        if status == "unexpected_error":
            raise RuntimeError(f"unexpected error in the decoder process:\n{payload}")

    def _start(self) -> None:
        # A socket, because reads from a pipe have no timeout.
        self._socket, child_socket = socket.socketpair()
        self._socket.settimeout(self._timeout)
        self._responses = self._socket.makefile("rb")
        # With `-m`, this module would also run as `__main__`, and define a second `DecoderError` class.
        program = f"from {__name__} import serve_requests; serve_requests({os.getpid()})"
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=subprocess.DEVNULL,
            )

    def close(self) -> None:
        """Kill the subprocess. The next `run` starts a new one."""
        process = self._process
        self._process = None
        if process:
            with process, self._socket, self._responses:
                process.kill()


@contextmanager
def create_decoder_pool(timeout: float) -> Iterator[Callable[[], DecoderProcess]]:
    """Yield a function that returns the calling thread's `DecoderProcess`. Close all of them on exit."""
    processes = defaultdict[int, DecoderProcess](lambda: DecoderProcess(timeout))
    try:
        yield lambda: processes[threading.get_ident()]
    finally:
        for process in processes.values():
            process.close()


def serve_requests(parent_pid: int) -> None:
    """Run the generators that arrive on stdin until it closes. This is the entry point of the subprocess."""
    exit_with_parent(parent_pid)
    with suppress(KeyboardInterrupt, EOFError):
        while True:
            generator, arguments = pickle.load(sys.stdin.buffer)
            try:
                for item in generator(*arguments):
                    _send_response("item", item)
            except DecoderError as error:
                _send_response("decoder_error", str(error))
            except Exception:
                _send_response("unexpected_error", traceback.format_exc())
            else:
                _send_response("done", None)


def _send_response(status: _Status, payload: object) -> None:
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        pickle.dump((status, payload), output)
