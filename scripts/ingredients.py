"""`multicourse ingredients` for launchers: accelerate launch scripts/ingredients.py --from runs/mine"""

from multicourse.commands import COMMANDS

if __name__ == "__main__":
    raise SystemExit(COMMANDS["ingredients"].run())
