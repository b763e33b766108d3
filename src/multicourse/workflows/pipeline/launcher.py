"""Running a stage under the user's launcher. No shell reads the command."""

import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from multicourse.errors import InputError, MulticourseError
from multicourse.train.launcher import handling_stop_signals


def launcher_words(launcher: str) -> list[str]:
    """Its program may also lie beside this Python, in an environment that is not activated."""
    try:
        name, *options = shlex.split(launcher)
    except ValueError:
        raise InputError(f"--launcher {launcher!r} is not a command.") from None
    if not (program := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)):
        raise InputError(f"--launcher: there is no program called {name}.")
    return [program, *options, "--module" if Path(name).name == "deepspeed" else "-m", "multicourse"]


def launch(launcher: str, command: str, settings: Any, is_finished: Callable[[], bool]) -> None:
    """The settings lie beside the run's folder, which every machine can see."""
    with NamedTemporaryFile("w", encoding="utf-8", dir=Path(settings.out).parent, prefix=".", suffix=".yaml") as file:
        file.write(settings.to_yaml())
        file.flush()
        process = subprocess.Popen([*launcher_words(launcher), command, "--config", file.name], stdout=2)
        was_stopped = _wait_for(process)
    if process.returncode and not (was_stopped or is_finished()):
        raise MulticourseError(f"{command} failed with status {process.returncode}. The same command resumes there.")
    if was_stopped and is_finished():
        raise KeyboardInterrupt


def _wait_for(process: subprocess.Popen[bytes]) -> bool:
    """Returns whether a signal asked it to stop. It gets the time to save."""
    stopped = threading.Event()

    def pass_on(number: int, _: object) -> None:
        stopped.set()
        if number != signal.SIGINT:  # a terminal sends that one to both
            process.terminate()

    with handling_stop_signals(pass_on):
        process.wait()
    return stopped.is_set()
