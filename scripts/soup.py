"""`multicourse soup` as a script: python scripts/soup.py runs/ingredients --out runs/soup"""

from multicourse.commands import COMMANDS

if __name__ == "__main__":
    raise SystemExit(COMMANDS["soup"].run())
