"""Turning a settings class and a function into a command with the shared conventions."""

import argparse
import importlib
import inspect
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from multicourse.config.settings import Settings, flag
from multicourse.console import console, is_main_process, printable
from multicourse.errors import InputError, MulticourseError, did_you_mean

INTERRUPTED = 130


@dataclass(frozen=True)
class Command:
    """`work` and `show` are `module:function`, imported only once the options are known to be good."""

    name: str
    summary: str
    settings: type[Settings]
    work: str  # settings -> a result that JSON can hold
    show: str | None = None  # prints the result to standard output, for people
    takes_configs: bool = False  # without --config, too

    def run(self, argv: Sequence[str] | None = None) -> int:
        """Run the command and return its exit status."""
        if sys.stdout is None:
            return _fail("Standard output is closed. Send it to a file, or to /dev/null.", InputError.exit_status)
        if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, a printed config must read back
            sys.stdout.reconfigure(encoding="utf-8")
        try:
            self._run(sys.argv[1:] if argv is None else argv)
        except MulticourseError as error:
            return _fail(str(error), error.exit_status)
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)
        except KeyboardInterrupt:
            return _fail("Interrupted.", INTERRUPTED)
        return 0

    def _run(self, argv: Sequence[str]) -> None:
        parser = self._parser()
        namespace, unknown = parser.parse_known_args(argv)
        if unknown:
            known = map(flag, [*self.settings.model_fields, "config", "print_config", "json"])
            raise InputError(f"Unknown option {unknown[0]}.{did_you_mean(unknown[0], known)} See --help.")
        flags = vars(namespace)
        configs, print_config, as_json = flags.pop("config"), flags.pop("print_config"), flags.pop("json")
        settings = self.settings.load(*flags.pop("files", []), *configs, **flags)
        if print_config:
            with _printing():
                print(settings.to_yaml(), end="")
            return
        with _stdout_to_stderr():
            result = imported(self.work)(settings)
        with _printing():
            if as_json and is_main_process():
                print(json.dumps(result))
            elif self.show and is_main_process():
                imported(self.show)(result)

    def _parser(self) -> argparse.ArgumentParser:
        parser = _Parser(prog=f"multicourse {self.name}", description=self.summary, allow_abbrev=False)
        positional = self.settings.positional
        parser.usage = f"%(prog)s [options] {positional.upper() if positional else ''}"
        presets = ", ".join(self.settings.presets())
        if self.takes_configs:
            parser.usage = "%(prog)s NAME|FILE... [options]"
            parser.add_argument("files", nargs="*", metavar="NAME|FILE", help="The same as --config.")
        parser.add_argument(
            "--config",
            action="append",
            default=[],
            metavar="NAME|FILE",
            help=f"A YAML file{f' or a preset ({presets})' if presets else ''}. Repeat it to layer several; flags win.",
        )
        parser.add_argument("--print-config", action="store_true", help="Print the settings as YAML, and stop.")
        parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        # A settings class's own fields form one group of the help, under the first line of its docstring.
        placed: set[str] = set()
        implied = self.settings.implied_by({})
        for owner in self.settings.__mro__:
            names = [name for name in inspect.get_annotations(owner) if name in self.settings.model_fields]
            group = parser.add_argument_group((owner.__doc__ or "").partition("\n")[0].rstrip("."))
            for name in (name for name in names if name not in placed):
                field = self.settings.model_fields[name]
                argument = _argument(field, implied.get(name, field.default), name == positional)
                if name == positional:
                    group.add_argument(name, **argument)
                else:
                    group.add_argument(flag(name), dest=name, **argument)
            placed.update(names)
        return parser


def imported(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _argument(field: FieldInfo, default: Any, positional: bool) -> dict[str, Any]:
    """argparse only collects the words. The settings class converts and checks them."""
    default = ",".join(map(str, default)) if isinstance(default, list) else default
    has_default = not field.is_required() and default not in (None, "", {}) and default is not False
    text = f"{field.description}{f' Default: {default}.' if has_default else ''}"
    argument: dict[str, Any] = {"default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    takes_several = get_origin(field.annotation) in (list, dict)
    if positional:
        return argument | {"nargs": "*" if takes_several else "?"}
    if field.annotation in (bool, bool | None):
        return argument | {"action": argparse.BooleanOptionalAction}
    if takes_several:
        return argument | {"nargs": "+", "action": "extend", "metavar": "ITEM"}
    if get_origin(field.annotation) is Literal:
        return argument | {"metavar": "|".join(get_args(field.annotation))}
    return argument | {"metavar": "VALUE"}


def _fail(message: str, status: int) -> int:
    rank = "" if is_main_process() else f" (rank {os.environ['RANK']})"
    console.print(f"error{rank}: {printable(message)}", style="red")
    return status


@contextmanager
def _printing() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        raise MulticourseError(f"Cannot write to standard output: {error.strerror}. The work is saved.") from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed and gloo log to standard output, also from C++, which would spoil `--json`."""
    sys.stdout.flush()
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)
