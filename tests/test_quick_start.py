"""The README's commands, in its order, each with options that make it small."""

import re
import shlex

from multicourse.cli import main
from multicourse.runs.folder import RunFolder
from tests.finetune.toys import reviews, write_glue, write_rows
from tests.support import ROOT, stories

BRIEFLY = "--steps 2 --batch-size 4"
SHRUNK = {
    "pipeline": "--pretrain steps=10,eval_every=10,eval_sequences=8 --ingredients steps=1 --soup sample=8 "
    "--multitask steps=2 --finetune steps=2 --report samples=1",
    "pretrain": f"{BRIEFLY} --eval-sequences 4 --eval-every 2",
    "finetune": BRIEFLY,
    "multitask": BRIEFLY,
    "ingredients": "--only 1,3 --eval-every 2",
    "soup": "--sample 4",
    "probe": "--rows 120 --no-random-weights",
}


def test_the_quick_start_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("multicourse.report.curves.MOST_CHARTS", 2)
    (tmp_path / "my-text").mkdir()
    (tmp_path / "my-text/stories.txt").write_text("\n".join(map(str.title, stories(200))))
    write_glue(tmp_path / "glue")
    for name, count in {"reviews": 30, "new": 3, "ten-examples": 10}.items():
        write_rows(tmp_path / f"{name}.csv", reviews(count))

    text = (ROOT / "README.md").read_text(encoding="utf-8")
    text = text.replace("accelerate launch pretrain/run.py", "multicourse pretrain")
    text = text.replace("distilbert/distilbert-base-uncased", "runs/demo/soup")  # so that it needs no hub
    commands = [
        shlex.split(line, comments=True)
        for line in re.findall(r"^multicourse ([a-z]+ [-\w].*(?:--|\").*)$", text, re.M)
    ]
    for command in commands:
        assert main([*command, *SHRUNK.get(command[0], "").split()]) == 0, command
        if "--out" in command:
            out = tmp_path / command[command.index("--out") + 1]
            assert out.stat().st_size if out.suffix else RunFolder(out).summary, command
    assert {command[0] for command in commands} >= {*SHRUNK, "detect", "predict", "fewshot", "report"}
    assert "prediction" in (tmp_path / "labelled.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert "Soups" in (tmp_path / "runs/demo/report.html").read_text(encoding="utf-8")
    assert "bigram_shift" in (tmp_path / "report.html").read_text(encoding="utf-8")
