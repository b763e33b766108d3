"""Lets a launcher start any command: `accelerate launch -m multicourse selfcheck`."""

from multicourse.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
