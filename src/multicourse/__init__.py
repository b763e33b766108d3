"""Pretrain text encoders with multi-perspective courses, and fine-tune them.

__init__.pyi lists the public API, which later releases keep working. Submodules are private.
"""

from typing import Any

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """A command's function checks its paths before it imports torch, as on the command line."""
    if name in __all__ and name.islower():
        from multicourse.commands import COMMANDS

        for command in COMMANDS.values():
            if command.work.endswith(f":{name}"):
                return globals().setdefault(name, command.as_function())
    return _load(name)
