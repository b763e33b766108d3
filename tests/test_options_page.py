import runpy

from multicourse.commands import COMMANDS
from multicourse.config.settings import flag
from tests.support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/options.py"))


def test_the_reference_of_options_is_current():
    is_current = SCRIPT["PAGE"].read_text(encoding="utf-8") == SCRIPT["page"]()
    assert is_current, "docs/options.md is out of date. Run: python scripts/options.py"


def test_each_option_is_in_its_commands_section_or_in_one_that_this_links_to():
    sections = dict(part.split("\n", 1) for part in SCRIPT["page"]().split("\n### ")[1:])
    for name, command in COMMANDS.items():
        text = sections[name] + "".join(body for title, body in sections.items() if f"[{title}](" in sections[name])
        listed = {line.split("`")[1].split()[0] for line in text.splitlines() if line.startswith("| `")}
        settings = command.settings
        assert listed == {key.upper() if key == settings.positional else flag(key) for key in settings.model_fields}
