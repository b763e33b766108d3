import json
import shutil
from fractions import Fraction

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
)

from multicourse import InputError, MulticourseError
from multicourse.cli import main
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.task.leakage import read_trained_on
from multicourse.soup.search import in_proportion
from multicourse.soup.tensors import TensorMerger, TensorReader
from tests.finetune.toys import VOCABULARY, write_encoder
from tests.soup.models import WEIGHTS, assert_mean, plain_mean, rewritten, sibling, soup, tensors
from tests.support import ROOT, hub_model

DENSE = "encoder.layer.0.output.dense.weight"


@pytest.fixture
def pair(encoder, tmp_path):
    return sibling(encoder, tmp_path / "a", 1), sibling(encoder, tmp_path / "b", 2)


def blended(folder, states, weights, dtype):
    files = [folder / f"{number}.safetensors" for number in range(len(states))]
    for state, file in zip(states, files, strict=True):
        save_file(state, file)
    blend = TensorMerger([TensorReader(file.name, [file]) for file in files])
    blend.write(folder / WEIGHTS, in_proportion(weights), dtype or blend.dtype)
    return tensors(folder)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([torch.float32, torch.float16, torch.bfloat16])), min_size=2),
    st.integers(0, 99),
)
def test_a_blend_is_the_mean_in_float64_and_keeps_what_all_agree_on(tmp_path_factory, members, seed):
    weights, chance = [members[0][0] + 1, *(weight for weight, _ in members[1:])], torch.Generator().manual_seed(seed)
    states = [{"own": torch.randn(3, 5, generator=chance).to(dtype)} for _, dtype in members]
    common = {"frozen": torch.randn(7, generator=chance), "places": torch.tensor([2**53 + 1, 3])}
    found = blended(tmp_path_factory.mktemp("blend"), [state | common for state in states], weights, None)
    torch.testing.assert_close(found.pop("own").double(), plain_mean(states, weights)["own"], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(found, common, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("values", "dtype", "mean"),
    [
        ([60000, 60000, 48000], torch.float16, 56000),  # the sum overflows fp16
        ([256] + [1] * 14, torch.bfloat16, 18),  # in bf16, 256 + 1 is 256
        ([1, 1 + 2**-40], torch.float64, 1 + 2**-41),
    ],
)
def test_sums_are_wider_than_half_precision_and_no_narrower_than_the_members(tmp_path, values, dtype, mean):
    states = [{"x": torch.tensor([value], dtype=dtype)} for value in values]
    found = blended(tmp_path, states, [1] * len(values), None)["x"]
    assert (found.dtype, found.item()) == (dtype, mean)


def test_the_command_writes_a_stock_model_with_its_recipe(encoder, tmp_path, capsys):
    members = [sibling(encoder, tmp_path / "all" / f"m|{number}", number) for number in (10, 9, 1)]
    assert main(["soup", str(tmp_path / "all"), "--weights", "1,2,5", "--out", str(tmp_path / "soup"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(own["name"], own["weight"]) for own in result["members"]] == [
        ("m|1", 1 / 8),
        ("m|9", 2 / 8),
        ("m|10", 5 / 8),
    ]
    assert (result["method"], result["warnings"], result["scores"]) == ("weighted", [], None)
    assert_mean(AutoModel.from_pretrained(tmp_path / "soup").state_dict(), list(map(tensors, members)), [5, 2, 1])
    assert AutoTokenizer.from_pretrained(tmp_path / "soup").tokenize("the soup") == ["the", "soup"]
    card = (tmp_path / "soup/README.md").read_text()
    assert "| m\\|10 | 0.6250 |" in card
    assert [file.name for file in (tmp_path / "soup").iterdir() if bytes(tmp_path) in file.read_bytes()] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all", "soup"]
    for _ in range(2):  # a soup that is kept among its members is not one of them
        assert len(soup(tmp_path / "all", out=tmp_path / "all/soup", overwrite=True)["members"]) == 3


@pytest.mark.parametrize("architecture", ["bert", "modernbert", "roberta", "electra", "deberta-v2"])
def test_shards_half_precision_ties_buffers_and_old_names_come_out_right(tmp_path, architecture):
    base = write_encoder(tmp_path / "base", architecture, AutoModelForMaskedLM)
    folders = [sibling(base, tmp_path / name, seed) for seed, name in enumerate("abc")]
    models = [AutoModelForMaskedLM.from_pretrained(folder) for folder in folders]
    (folders[0] / WEIGHTS).unlink()
    models[0].half().save_pretrained(folders[0], max_shard_size=5000)
    assert len(list(folders[0].glob("*.safetensors"))) > 2
    # Saved by hand from a compiled model: every tied tensor twice, under TensorFlow's names, with a buffer.
    by_hand = {
        "_orig_mod." + name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.clone()
        for name, tensor in models[1].state_dict().items()
    }
    rewritten(
        folders[1], lambda _: by_hand | {f"{models[1].base_model_prefix}.embeddings.position_ids": torch.arange(9)}
    )

    soup(*folders, weights=[1, 2, 4], out=tmp_path / "soup")
    merged, report = AutoModelForMaskedLM.from_pretrained(tmp_path / "soup", output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []
    assert merged.dtype == torch.float32
    assert_mean(merged.state_dict(), [model.state_dict() for model in models], [1, 2, 4])
    assert merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    assert len(tensors(tmp_path / "soup")) == len(list(merged.parameters()))


def test_bin_members_merge_with_their_ties_in_either_of_torchs_formats(tmp_path):
    base = write_encoder(tmp_path / "base", auto_class=AutoModelForMaskedLM)
    folders = [sibling(base, tmp_path / name, seed) for seed, name in enumerate("abc")]
    states = [AutoModelForMaskedLM.from_pretrained(folder).state_dict() for folder in folders]
    for folder, state, is_zip in zip(folders, states, (True, False), strict=False):
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
        (folder / WEIGHTS).unlink()
    soup(*folders, weights=[1, 2, 4], out=tmp_path / "soup")
    assert_mean(AutoModelForMaskedLM.from_pretrained(tmp_path / "soup").state_dict(), states, [1, 2, 4])
    assert tensors(tmp_path / "soup").keys() == tensors(base).keys()


def test_members_in_half_precision_give_a_soup_in_it_unless_told_otherwise(pair, tmp_path):
    for folder in pair:
        rewritten(folder, lambda state: {name: tensor.bfloat16() for name, tensor in state.items()})
    soup(*pair, out=tmp_path / "own")
    soup(*pair, dtype="fp32", out=tmp_path / "wide")
    assert AutoModel.from_pretrained(tmp_path / "own").dtype == torch.bfloat16
    assert_mean(AutoModel.from_pretrained(tmp_path / "wide").state_dict(), list(map(tensors, pair)), [1, 1])


def test_members_with_different_heads_and_prefixes_give_their_encoder(encoder, trained, tmp_path):
    members = [trained("classification").model, trained("tagging").model, encoder]
    result = soup(*members, out=tmp_path / "soup")
    assert "different heads" in result["warnings"][-1]
    bodies = [AutoModel.from_pretrained(member, add_pooling_layer=False).state_dict() for member in members]
    bodies[0] = {name: bodies[0][name] for name in bodies[2]}  # without the layer that pools
    assert_mean(tensors(tmp_path / "soup"), bodies, [1, 1, 1])
    assert json.loads((tmp_path / "soup/config.json").read_text())["architectures"] == ["BertModel"]
    assert not (tmp_path / "soup/task.json").exists()


def test_a_soup_of_answering_models_abstains_at_the_mean_of_their_thresholds(trained, tmp_path):
    members = [sibling(trained("qa").model, tmp_path / name, 0) for name in "ab"]
    for member, threshold in zip(members, (1.0, 5.0), strict=True):
        record = json.loads((member / "task.json").read_text())
        (member / "task.json").write_text(json.dumps(record | {"usage": record["usage"] | {"threshold": threshold}}))
    soup(*members, weights=[3, 1], out=tmp_path / "soup")
    assert json.loads((tmp_path / "soup/task.json").read_text())["usage"]["threshold"] == pytest.approx(2)


def test_a_hub_model_merges_with_a_local_copy_under_other_names(tmp_path):
    name = hub_model("google/bert_uncased_L-2_H-128_A-2")
    model = AutoModel.from_pretrained(name)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.load_state_dict({key: tensor + 0.01 for key, tensor in before.items()})
    model.save_pretrained(tmp_path / "local")
    AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "local")
    assert soup(name, tmp_path / "local", out=tmp_path / "soup")["members"][0]["name"] == name
    assert_mean(AutoModel.from_pretrained(tmp_path / "soup").state_dict(), [before, model.state_dict()], [1, 1])


def with_value(value):
    return lambda folder: rewritten(folder, lambda state: state | {DENSE: state[DENSE].fill_diagonal_(value)})


def with_other_tokenizer(folder):
    BertTokenizer(vocab={word: at for at, word in enumerate(VOCABULARY[:5] + VOCABULARY[:4:-1])}).save_pretrained(
        folder
    )


def with_unsafe_pickle(folder):
    (folder / WEIGHTS).unlink()
    torch.save({"weights": Fraction(1, 2)}, folder / "pytorch_model.bin")


def cut_short(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])


FAULTS = {
    "different shapes.*intermediate": lambda folder: write_encoder(folder, intermediate_size=8),
    "different shapes or designs: num_hidden_layers": lambda folder: write_encoder(folder, num_hidden_layers=2),
    "num_attention_heads is 2 in one and 4": lambda folder: edit_config(folder, num_attention_heads=4),
    "model_type is bert in one and electra": lambda folder: write_encoder(folder, "electra"),
    "b has no tokenizer": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
    "a and b share no starting point": lambda folder: write_encoder(folder, seed=5),
    "different tokenizers": with_other_tokenizer,
    f"b has values that are NaN or infinite, in bert.{DENSE}": with_value(torch.nan),
    "b has values that are NaN or infinite": with_value(-torch.inf),
    f"b lacks the weights bert.{DENSE}": lambda folder: rewritten(folder, lambda own: own.pop(DENSE).any() and own),
    "weights of .*b are damaged": cut_short,
    "pytorch_model.bin are damaged, or hold code": with_unsafe_pickle,
    "quantised": lambda folder: edit_config(folder, quantization_config={"quant_method": "bitsandbytes"}),
    "task.json is damaged": lambda folder: (folder / "task.json").write_text('{"format": 1}'),
    "no such model folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_member_that_does_not_fit_is_refused_with_the_cause_and_nothing_is_left(pair, tmp_path, cause):
    FAULTS[cause](pair[1])
    with pytest.raises(InputError, match=cause):
        soup(*pair, out=tmp_path / "new" / "soup")
    assert {path.name for path in tmp_path.iterdir()} <= {"a", "b"}


def test_a_member_of_weight_zero_is_checked_too(pair, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        soup(with_value(torch.nan)(pair[0]), pair[1], weights=[0, 1], out=tmp_path / "soup")


def test_models_of_different_kinds_with_the_same_head_are_refused(trained, tmp_path):
    with pytest.raises(InputError, match=r"is for ranking, and .* for regression"):
        soup(trained("ranking").run, trained("regression").run, out=tmp_path / "soup")


def test_whole_numbers_that_differ_have_no_mean(tmp_path):
    with pytest.raises(InputError, match="differ in x, whole numbers"):
        blended(tmp_path, [{"x": torch.tensor([value]), "y": torch.ones(1)} for value in (1, 3)], [1, 1], None)


@pytest.mark.parametrize(("labels", "cause"), [("ba", "a different order"), ("ac", "different labels")])
def test_labels_must_agree_unless_the_heads_are_left_out(tmp_path, labels, cause):
    members = [
        write_encoder(tmp_path / own, auto_class=AutoModelForSequenceClassification, id2label=dict(enumerate(own)))
        for own in ("ab", labels)
    ]
    with pytest.raises(InputError, match=cause):
        soup(*members, out=tmp_path / "soup")
    soup(*members, encoder_only=True, out=tmp_path / "soup")
    assert tensors(tmp_path / "soup").keys() == AutoModel.from_pretrained(members[0]).state_dict().keys()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "1,2,3"}, "3 numbers for 2 members: a, b"),
        ({"weights": "0,0"}, "all 0"),
        ({"weights": "1,-1"}, "greater than or equal to 0"),
        ({"weights": "1,nan"}, "finite"),
        ({"weights": "1,2", "method": "greedy"}, "sets its own weights"),
        ({"method": "greedy", "temperature": 2}, "only for --method weighted"),
        ({"data": "absent.csv"}, "no such file"),
        ({"metric": "f1"}, "needs scores"),
        ({"method": "weighted"}, "needs scores.*or else --weights"),
        ({"corpus": "text"}, "detection heads and a generator, or a masked"),
    ],
    ids=str,
)
def test_options_that_cannot_work_are_refused(pair, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        soup(*pair, **options, out=tmp_path / "soup")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_members_that_name_different_parents_must_be_close(trained, tmp_path):
    model = trained("classification").model
    spread = tensors(model)[f"bert.{DENSE}"].std().item()
    near, far = (sibling(model, tmp_path / str(share), 0, share * spread) for share in (0.05, 1))
    assert soup(model, far, out=tmp_path / "siblings")["warnings"] == []
    for member in (near, far):
        edit_json(member / "task.json", lambda task: task | {"parent": task["parent"] | {"fingerprint": "0"}})
    assert soup(model, near, out=tmp_path / "cousins")["warnings"] == []
    with pytest.raises(InputError, match=r"share no starting point.*correlate at 0\.[5-8]"):
        soup(model, far, out=tmp_path / "strangers")


def test_the_layer_that_pools_does_not_make_unrelated_classifiers_look_related(trained, tmp_path):
    model = trained("classification").model
    stranger = sibling(model, tmp_path / "stranger", 0, noise=100)
    with pytest.raises(InputError, match=r"share no starting point.*correlate at -?0\.0"):
        soup(model, stranger, out=tmp_path / "soup")


def test_a_head_from_another_seed_is_refused_even_beside_a_common_layer(tmp_path):
    first = write_encoder(tmp_path / "a", "modernbert", AutoModelForSequenceClassification, num_labels=5)
    second = sibling(first, tmp_path / "b", 0, noise=0)
    rewritten(second, lambda state: state | {"classifier.weight": state["classifier.weight"].flip(1)})
    with pytest.raises(InputError, match="The heads of a and b started from different random weights"):
        soup(first, second, out=tmp_path / "soup")
    assert soup(first, second, encoder_only=True, out=tmp_path / "soup")["warnings"] == []


def test_a_member_without_a_tokenizer_merges_once_it_is_given_one(pair, tmp_path):
    FAULTS["b has no tokenizer"](pair[1])
    with pytest.raises(InputError, match=r"Copy the tokenizer\*\.json files"):
        soup(*pair, out=tmp_path / "soup")
    for file in pair[0].glob("tokenizer*.json"):
        shutil.copy(file, pair[1])
    soup(*pair, out=tmp_path / "soup")
    assert_mean(tensors(tmp_path / "soup"), list(map(tensors, pair)), [1, 1])


def test_a_soup_remembers_the_classes_that_any_member_has_seen(tmp_path):
    stored = next(
        path.parent for path in ROOT.glob("tests/stored/heads-1/*/model/heads.json") if "episodes" in path.read_text()
    )
    members = [sibling(stored, tmp_path / name, 0, noise=0) for name in "ab"]
    for member, seen in zip(members, (["x", "y"], ["y", "z"]), strict=True):
        edit_json(member / "heads.json", lambda record, seen=seen: record | {"seen_classes": seen})
    for encoder_only in (False, True):
        soup(*members, encoder_only=encoder_only, out=tmp_path / "soup", overwrite=True)
        saved = SavedHeads.read(str(tmp_path / "soup"))
        assert (saved.adaptation is None, [*saved.seen_classes]) == (
            encoder_only,
            [] if encoder_only else ["x", "y", "z"],
        )
        assert read_trained_on(str(tmp_path / "soup")).classes == {"x", "y", "z"}


def test_only_a_soups_own_files_are_ever_replaced(pair, tmp_path):
    out = tmp_path / "soup"
    first = soup(*pair, out=out)
    before = tensors(out)
    assert soup(*pair, out=out) == first
    broken = with_value(torch.nan)(sibling(pair[0], tmp_path / "broken", 0))
    for models, options, cause in [
        (pair, {"out": out, "weights": [1, 2]}, "was made with .*--weights"),
        ((pair[0], broken), {"out": out}, "another set of members"),
        ((pair[0], broken), {"out": out, "overwrite": True}, "NaN"),
        (pair, {"out": pair[0], "overwrite": True}, "something other than a run"),
        ((out, pair[0]), {"out": out, "overwrite": True}, "which is an input"),
        (pair[:1], {"out": tmp_path / "lone"}, "two or more"),
    ]:
        with pytest.raises(InputError, match=cause):
            soup(*models, **options)
    with FileLock(out / ".lock"), pytest.raises(InputError, match="Another job"):
        soup(*pair, out=out, overwrite=True)
    torch.testing.assert_close(tensors(out), before)
    assert [path for path in out.iterdir() if path.is_dir()] == []

    (out / "notes.txt").write_text("mine")
    soup(*pair, weights=[0, 1], out=out, overwrite=True)
    torch.testing.assert_close(tensors(out), tensors(pair[1]), rtol=0, atol=0)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_released_soup_is_replaced_only_with_overwrite(pair, tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/soup-1/soup", tmp_path / "soup")
    with pytest.raises(InputError, match="pass --overwrite"):
        soup(*pair, out=out)
    soup(*pair, out=out, overwrite=True)
    assert_mean(tensors(out), list(map(tensors, pair)), [1, 1])
    assert not (out / "generator").exists()


def test_a_full_disk_leaves_the_old_soup(pair, tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    soup(*pair, out=tmp_path / "soup")
    monkeypatch.setattr("multicourse.soup.tensors.save_file", no_room)
    with pytest.raises(MulticourseError, match="No space left"):
        soup(*pair, weights=[1, 0], out=tmp_path / "soup", overwrite=True)
    assert_mean(tensors(tmp_path / "soup"), list(map(tensors, pair)), [1, 1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "soup"]
