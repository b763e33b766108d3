"""`multicourse ingredients` for launchers: accelerate launch scripts/ingredients.py --from runs/mine"""

from multicourse.commands import INGREDIENTS

if __name__ == "__main__":
    raise SystemExit(INGREDIENTS.run())
