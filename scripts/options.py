"""Write the reference of options in docs/options.md from the settings classes. The text above it is kept."""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from multicourse.commands import COMMANDS
from multicourse.config.command import Command, shown_default
from multicourse.config.settings import Settings, flag

PAGE = Path(__file__).resolve().parents[1] / "docs/options.md"
MARK = "<!-- `python scripts/options.py` writes the rest of this page. -->\n"

Group = type[Settings]  # a class stands for the options that it declares itself


def page() -> str:
    users: dict[Group, list[str]] = defaultdict(list)
    for command in COMMANDS.values():
        for group in groups_of(command):
            users[group].append(command.name)
    shared = {group: names for group, names in users.items() if len(names) > 1}

    parts = [PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK.strip(), "## Commands", index()]
    for command in COMMANDS.values():
        parts += command_section(command, [group for group in groups_of(command) if group in shared])
    parts.append("## Shared options")
    for group, names in shared.items():
        parts += [f"### {title(group)}", f"These are options of {', '.join(map(link, names))}.", table([group])]
    return "\n\n".join(parts) + "\n"


def groups_of(command: Command) -> list[Group]:
    return [group for group in command.settings.__mro__ if issubclass(group, Settings) and declared(group)]


def declared(group: Group) -> list[str]:
    return [name for name in inspect.get_annotations(group) if name in group.model_fields]


def title(group: Group) -> str:
    return (group.__doc__ or "").partition(".")[0]


def link(heading: str) -> str:
    return f"[{heading}](#{re.sub(r'[^a-z -]', '', heading.lower()).replace(' ', '-')})"


def index() -> str:
    rows = [
        f"| {link(name)} | `{command.work.partition(':')[2]}` | `{command.settings.__name__}` |"
        for name, command in COMMANDS.items()
    ]
    return "\n".join(["| Command | Python function | Settings class |", "|---|---|---|", *rows])


def command_section(command: Command, shared: list[Group]) -> Iterator[str]:
    yield from (f"### {command.name}", command.summary, f"```sh\nmulticourse {command.name} {command.example}\n```")
    if presets := command.settings.presets():
        yield f"Presets for `--config`: {', '.join(f'`{name}`' for name in presets)}."
    if particular := [group for group in groups_of(command) if group not in shared]:
        yield table(particular, first=command.placeholders)
    if shared:
        yield f"It also takes these shared options: {', '.join(link(title(group)) for group in shared)}."


def table(groups: list[Group], first: Collection[str] = ()) -> str:
    rows: dict[str, str] = {}
    for group in groups:  # a subclass comes before the class whose option it replaces
        rows |= {name: row(group, name) for name in declared(group) if name not in rows}
    names = dict.fromkeys(name for name in (*first, *rows) if name in rows)
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *(rows[name] for name in names)])


def row(group: Group, name: str) -> str:
    field = group.model_fields[name]
    option = name.upper() if name == group.positional else flag(name)
    if get_origin(field.annotation) is Literal:
        option += " " + "|".join(get_args(field.annotation))
    default = "required" if field.is_required() else shown_default(field)
    meaning = re.sub(r"`([^`]*)`|(--[\w-]+)", r"`\1\2`", " ".join((field.description or "").split()))  # flags as code
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{option}`", default, meaning)) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
