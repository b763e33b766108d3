"""`multicourse finetune` for launchers: accelerate launch finetune/run.py --model ENCODER --task glue"""

from multicourse.commands import COMMANDS

if __name__ == "__main__":
    raise SystemExit(COMMANDS["finetune"].run())
