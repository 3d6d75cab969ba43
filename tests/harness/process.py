"""Child processes that never outlive the script that started them."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.seccomp import prctl
from harness.wait import DEADLINE

Command = Sequence[str | Path]

_PR_SET_PDEATHSIG = 1


def run(command: Command, *, stdin: str = "", timeout: float = 600) -> str:
    """Runs a command to its end and returns its output. A failure raises an error that quotes it."""
    done = subprocess.run(
        command,
        input=stdin,
        timeout=timeout,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        preexec_fn=_die_with_parent,
    )
    if done.returncode != 0:
        words = shlex.join(map(str, command))
        raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


class Process:
    """A background process whose output is appended to `log`.

    The kernel kills it when the *thread* that started it ends, so start it from the main thread.
    """

    def __init__(
        self,
        command: Command,
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        before_exec: Callable[[], None] | None = None,
    ) -> None:
        def prepare() -> None:
            _die_with_parent()
            if before_exec:
                before_exec()

        self._name = Path(command[0]).name
        self._log = log
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command,
                cwd=log.parent,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=prepare,
            )
        self.pid = self._child.pid

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def check(self) -> None:
        """Raises an error with the end of the log if the process has ended."""
        if not self.running:
            raise RuntimeError(f"{self._name} exited with {self._child.returncode}:\n{tail(self._log)}")

    def wait(self, timeout: float = DEADLINE) -> int:
        return self._child.wait(timeout)

    def terminate(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        self._child.terminate()
        return self.wait()

    def kill(self) -> None:
        self._child.kill()
        self.wait()


def tail(log: Path, lines: int = 40) -> str:
    return "\n".join(line[:1000] for line in log.read_text(errors="replace").splitlines()[-lines:])


def _die_with_parent() -> None:
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
