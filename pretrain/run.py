"""`multicourse pretrain` for launchers: accelerate launch pretrain/run.py --courses rtd,std,itd"""

from multicourse.commands import COMMANDS

if __name__ == "__main__":
    raise SystemExit(COMMANDS["pretrain"].run())
