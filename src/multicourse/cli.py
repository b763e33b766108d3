"""The `multicourse` command."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from multicourse.commands import COMMANDS
from multicourse.errors import InputError, did_you_mean


def usage() -> str:
    lines = [f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: multicourse COMMAND [options]", "", *lines, "", "Each command answers --help."])


def main(argv: Sequence[str] | None = None) -> int:
    name, *options = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return COMMANDS[name].run(options)
    if name in ("-h", "--help", "--version"):
        print(version("multicourse") if name == "--version" else usage())
        return 0
    print(f"error: Unknown command {name}.{did_you_mean(name, COMMANDS)}\n\n{usage()}", file=sys.stderr)
    return InputError.exit_status
