"""The `multicourse` command."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from multicourse.commands import COMMANDS, GROUPS
from multicourse.errors import InputError, did_you_mean


def usage() -> str:
    lines = ["usage: multicourse COMMAND [options]"]
    for title, commands in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {command.name:<13}{command.summary}" for command in commands)]
    return "\n".join([*lines, "", "Each command answers --help with its usual options, and --help-all with every one."])


def main(argv: Sequence[str] | None = None) -> int:
    name, *options = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return COMMANDS[name].run(options)
    if name in ("-h", "--help", "--version"):
        print(version("multicourse") if name == "--version" else usage())
        return 0
    print(f"error: Unknown command {name}.{did_you_mean(name, COMMANDS)}\n\n{usage()}", file=sys.stderr)
    return InputError.exit_status
