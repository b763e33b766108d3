import os
import shlex
import subprocess
import sys

import pytest
import yaml

from multicourse import InputError, PretrainSettings
from multicourse.cli import COMMANDS, main
from multicourse.config.settings import flag
from multicourse.courses.curriculum import Curriculum
from multicourse.train.layout import Layout

CONFIG = "# Mine\nlr: 1e-3\nbatch_size: 4\ncourses: rtd,std\ncorpus: café.txt\n"


@pytest.fixture
def printed(capfd):
    def print_config(*flags):
        assert main(["pretrain", "--print-config", *map(str, flags)]) == 0
        return capfd.readouterr().out

    return print_config


def test_flags_win_in_any_order_and_later_files_over_earlier(printed, tmp_path):
    (tmp_path / "mine.yaml").write_text(CONFIG, encoding="utf-8")
    configs = ["--config", "electra-small", "--config", tmp_path / "mine.yaml"]
    assert printed("--lr", "0.25", *configs) == printed(*configs, "--lr", "0.25")
    values = yaml.safe_load(printed("--lr", "0.25", *configs))
    assert [values[name] for name in ("lr", "batch_size", "width", "courses")] == [0.25, 4, 256, ["rtd", "std"]]


@pytest.mark.parametrize("preset", PretrainSettings.presets())
def test_a_printed_config_reads_back(printed, tmp_path, preset):
    first = printed("--config", preset, "--corpus", "no", "1,2 é.txt", "--loss-weights", "rtd=2")
    (tmp_path / "printed.yaml").write_text(first, encoding="utf-8")
    assert printed("--config", tmp_path / "printed.yaml") == first
    settings = PretrainSettings.load(tmp_path / "printed.yaml")
    assert settings.corpus == ["no", "1,2 é.txt"]
    assert Curriculum.from_settings(settings).weights["rtd"] == 2
    assert Layout.plan(settings).micro_batches * Layout.plan(settings).micro_batch_size == settings.batch_size


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n\r\n").encode(),
        CONFIG.replace("batch_size", "Batch-Size").encode(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    (tmp_path / "mine.yaml").write_bytes(content)
    expected = PretrainSettings(lr=0.001, batch_size=4, courses=["rtd", "std"], corpus=["café.txt"])
    assert PretrainSettings.load(tmp_path / "mine.yaml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"lr: 1\nsteps: 2\nlr: 3\n", "line 3: lr is set twice"),
        (b"seq_len: 16\nSeq-Len: 32\n", "seq_len is set twice"),
        (b"stpes: 2\n", "Did you mean steps"),
        (b"steps: 2.5\n", "--steps 2.5"),
        (b"steps: yes\n", "--steps True"),
        (b"- lr\n", "name: value"),
        (b"format: 3\n", "newer multicourse"),
        (b"lr: !!python/object/apply:os.getcwd []\n", "line 1"),
        (CONFIG.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        PretrainSettings.load(tmp_path / "mine.yaml")


def test_a_deepspeed_file_as_people_write_it(tmp_path, capfd):
    path = tmp_path / "ds.json"
    zero = '"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8, "allgather_bucket_size": "auto"}'
    path.write_text(f'{{\n\t{zero},\n\t"bf16": {{"enabled": "auto"}},\n\t"gradient_clipping": 3\n}}', "utf-8-sig")
    config = Layout.plan(PretrainSettings(deepspeed=path)).deepspeed
    assert config == {"zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000_000}}
    assert capfd.readouterr().err.count("is ignored") == 1
    path.write_text(f"{{{zero}, {zero}}}")
    with pytest.raises(InputError, match="zero_optimization is set twice"):
        Layout.plan(PretrainSettings(deepspeed=path))


def test_a_config_is_printed_as_utf8_in_any_locale():
    command = [sys.executable, "-m", "multicourse", "pretrain", "--print-config", "--corpus", "語.txt"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "- 語.txt" in printed.decode()


def test_continuing_lowers_a_presets_rate_but_not_the_users(tmp_path):
    (tmp_path / "mine.yaml").write_text("lr: 0.5")
    assert PretrainSettings.load("mcl-base", init_from="a/b").lr == 1e-4
    assert PretrainSettings.load("mcl-base", tmp_path / "mine.yaml", init_from="a/b").lr == 0.5


@pytest.mark.parametrize("configs", [(), ("tiny",)], ids=str)
def test_replacing_is_giving_the_last_flag(configs):
    plain, continued = PretrainSettings.load(*configs), PretrainSettings.load(*configs, init_from="a/b")
    assert plain.replace(init_from="a/b") == continued
    assert continued.replace(init_from=None) == plain
    assert plain.replace(lr=0.5).replace(init_from="a/b").lr == 0.5


def test_settings_know_what_was_given(tmp_path):
    (tmp_path / "mine.yaml").write_text("train_minutes: 5\nseed: 0")
    assert PretrainSettings().given == set()
    assert PretrainSettings(init_from="a/b").given == {"init_from"}
    settings = PretrainSettings.load(tmp_path / "mine.yaml", clip=2)
    assert settings.given == {"train_minutes", "seed", "clip"}
    assert settings.replace(steps=3).given == {"steps", "seed", "clip"}
    assert PretrainSettings.load(tmp_path / "mine.yaml", "tiny", lr=1).given == {"seed", "lr"}


def test_steps_replace_an_earlier_layers_minutes(tmp_path):
    (tmp_path / "mine.yaml").write_text("train_minutes: 5")
    assert PretrainSettings.load(tmp_path / "mine.yaml", steps=3).train_minutes is None


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "multicourse", "finetune", "--help-all"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "datasets"})


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_help_fits_a_screen_with_an_example_that_parses_and_the_rest_is_in_help_all(command, capsys, monkeypatch):
    def shown(option):
        with pytest.raises(SystemExit):
            command.run([option])
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "100")
    short, whole = shown("--help"), shown("--help-all")
    assert len(short.splitlines()) <= 45
    for name, field in command.settings.model_fields.items():
        assert field.description
        assert name == command.settings.positional or flag(name) in (short if field.is_required() else whole)
    assert command.run([*shlex.split(command.example), "--print-config"]) == 0


@pytest.mark.parametrize("name", ["deep.yaml", "deep.json"])
def test_deep_nesting_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"corpus": ' + "[" * 5000 + "]" * 5000 + "}")
    with pytest.raises(InputError, match="nested too deeply"):
        PretrainSettings.load(tmp_path / name)
