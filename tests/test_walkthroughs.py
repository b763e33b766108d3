"""The commands of the README and the walk-throughs, from the pages' own text, with options that make them small."""

import re
import runpy
import shlex
from pathlib import Path

import openpyxl
import pytest

from multicourse.cli import main
from multicourse.runs.folder import RunFolder
from tests.finetune.toys import reviews, write_encoder, write_glue, write_rows, write_workbook
from tests.support import ROOT, stories

BRIEFLY = "--steps 2 --batch-size 4"
SHRUNK = {
    "pipeline": "--pretrain steps=10,eval_every=10,eval_sequences=8 --ingredients steps=1 --soup sample=8 "
    "--multitask steps=2 --finetune steps=2 --report samples=1",
    "pretrain": f"{BRIEFLY} --eval-sequences 4 --eval-every 2",
    "finetune": BRIEFLY,
    "ingredients": "--steps 1 --eval-every 2",
    "soup": "--sample 4",
}
STAND_INS = {
    "accelerate launch pretrain/run.py": "multicourse pretrain",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "encoder",
    "sentence-transformers/all-MiniLM-L6-v2": "encoder",
    "distilbert/distilbert-base-uncased": "encoder",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-text").mkdir()
    Path("my-text/stories.txt").write_text("\n".join(map(str.title, stories(200))))
    write_glue(Path("glue"))
    write_encoder(Path("encoder"))


def page(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    for real, stand_in in STAND_INS.items():
        text = text.replace(real, stand_in)
    return text


def run(lines, capfd, shrunk=SHRUNK):
    for line in lines:
        command, _, redirection = line.partition(" > ")
        name, *options = shlex.split(command, comments=True)
        capfd.readouterr()
        assert main([name, *options, *shrunk.get(name, "").split()]) == 0, f"{line}\n{capfd.readouterr().err}"
        if redirection:
            Path(redirection).write_text(capfd.readouterr().out, encoding="utf-8")


def typed(text):
    return re.findall(r"^(?:\$ )?multicourse ([a-z]+ .*--.*)$", text, re.MULTILINE)


def test_the_readmes_main_path(capfd):
    run(typed(page("README.md")), capfd, SHRUNK | {"ingredients": f"{SHRUNK['ingredients']} --only 1,3"})
    assert len(RunFolder(Path("runs/glue")).summary["tasks"]) == 8
    assert "the soup" in Path("report.html").read_text(encoding="utf-8")


def test_the_readmes_starting_points_that_need_no_gpu(capfd):
    write_rows(Path("reviews.csv"), reviews(30))
    Path("my-text/stories.txt").write_text("\n".join(next(iter(row.values())) for row in reviews(300)))
    offline = SHRUNK | {"finetune": f"{BRIEFLY} --model encoder"}
    lines = re.findall(r"\| `multicourse ([^`]*)` \|", page("README.md"))
    run([line for line in lines if not re.search("--launcher|^pretrain --corpus", line)], capfd, offline)
    assert sorted(RunFolder(path).record()["stage"] for path in Path("runs").iterdir()) == [
        "finetune",
        "pipeline",
        "pretrain",
        "pretrain",
    ]
    assert "Soups" in Path("runs/demo/report.html").read_text(encoding="utf-8")


def test_from_raw_text_to_glue(capfd):
    run(typed(page("docs/from-text.md")), capfd)
    assert set(RunFolder(Path("runs/glue")).summary["tasks"]) == {"mrpc", "stsb", "rte"}
    assert len(RunFolder(Path("runs/soup")).summary["members"]) == 3
    assert "STS-B: spearman on dev" in Path("report.html").read_text(encoding="utf-8")


def test_from_a_spreadsheet_to_a_served_model(capfd):
    for seed, name in enumerate(("tickets", "test", "later")):
        rows = [tuple(row.values()) for row in reviews(30, seed)]
        write_workbook(f"{name}.xlsx", messages=[("Message", "Category"), *rows])
    text = page("docs/from-spreadsheet.md")
    tickets = re.findall(r"^\| (\d+) \| (.*?) \|", text, re.MULTILINE)
    write_workbook("new.xlsx", messages=[("Ticket", "Message"), *tickets])
    run(typed(text), capfd)

    header, *rows = openpyxl.load_workbook("labelled.xlsx").active.values
    assert (header, len(rows)) == (("Ticket", "Message", "prediction", "confidence"), 3)
    assert "later.json" in Path("tickets.html").read_text(encoding="utf-8")
    Path("serve.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    capfd.readouterr()
    runpy.run_path("serve.py")
    assert capfd.readouterr().out.count("'prediction': ") == 2


def test_from_text_in_your_language_to_a_served_model(capfd):
    write_rows(Path("train.tsv"), reviews(30), delimiter="\t")
    write_rows(Path("test.tsv"), reviews(12, seed=1), delimiter="\t")
    Path("new.tsv").write_text("\n".join(["text", *(row["text"] for row in reviews(3, seed=2))]))
    Path("reviews").mkdir()
    Path("reviews/all.txt").write_text("\n".join(row["text"] for row in reviews(300, seed=3)))
    run([line.replace(" --train-minutes 5", "") for line in typed(page("docs/from-your-language.md"))], capfd)
    header, *rows = Path("labelled.csv").read_text(encoding="utf-8-sig").splitlines()
    assert (header, len(rows)) == ("text,prediction,confidence", 3)
