"""Cutting a trained encoder, and pretraining with a teacher."""

import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from multicourse import (
    ExportSettings,
    FinetuneSettings,
    IngredientsSettings,
    InputError,
    PrepareSettings,
    PretrainSettings,
    ReportSettings,
    SoupSettings,
    export_checkpoint,
    finetune_model,
    make_soup,
    prepare_corpus,
    pretrain_encoder,
    train_ingredients,
    write_report,
)
from multicourse.courses.course import Draws
from multicourse.courses.sequences import Sequences
from multicourse.finetune.model.pooled import is_pooled_export
from multicourse.models.pooling import Pooling
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.cost import operations_per_token
from multicourse.pretrain.start import StartModels
from tests.finetune.toys import pairs, prices, write_rows
from tests.pretrain.starts import BODIES, stock_states, write_labelled
from tests.reference import Reference, distances
from tests.support import (
    assert_identical,
    assert_same_training,
    on_two_ranks,
    small,
    small_flags,
    stage_of,
    stepper_of,
    stop_after,
    stories,
    write_stories,
)

OTHER_WORDS = "zebras quiz jovial foxes while kangaroos juggle"
GREEK = "ο μάγειρας μαγείρεψε το γεύμα χθες"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_stories(tmp_path_factory.mktemp("text") / "stories.jsonl")


@pytest.fixture(scope="module")
def wide_tokenizers(tmp_path_factory):
    """Of each kind, with words and a script that the stories lack."""
    folder = tmp_path_factory.mktemp("wide")
    lines = [f"{story} {OTHER_WORDS} {GREEK}" for story in stories(200)]
    (folder / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    kinds = "wordpiece", "bpe", "unigram"
    for kind in kinds:
        prepare_corpus(
            PrepareSettings(corpus=folder / "text.txt", tokenizer_kind=kind, vocab_size=600, out=folder / kind)
        )
    return {kind: load_tokenizer(str(folder / kind)) for kind in kinds}


def untrained(text, out, **changes):
    pretrain_encoder(small(text, recipe="default", courses="mlm", steps=1, lr=1e-12, out=out, **changes))
    return out / "encoder"


@pytest.mark.parametrize(
    ("architecture", "kind"), [*zip(BODIES, ["wordpiece", "bpe", "unigram"] * 3, strict=True)], ids=str
)
def test_a_cut_encoder_gives_the_lower_layers_states_and_splits_text_as_before(
    text, saved, wide_tokenizers, tmp_path, architecture, kind
):
    whole = wide_tokenizers[kind]
    start = saved(architecture, tokenizer=whole, max_position_embeddings=250)
    cut = untrained(text, tmp_path / "run", init_from=start, keep_layers=2, keep_tokens=len(whole) - 1)
    trimmed, known = AutoTokenizer.from_pretrained(cut), stories(3, seed=9)
    assert len(trimmed) == AutoModel.from_pretrained(cut).config.vocab_size < len(whole) - 5
    assert [trimmed.tokenize(each) for each in known] == [whole.tokenize(each) for each in known]
    pieces = trimmed.tokenize(OTHER_WORDS)
    assert len(pieces) > len(whole.tokenize(OTHER_WORDS))
    assert trimmed.convert_tokens_to_string(pieces).strip() == OTHER_WORDS

    layers = {"layer_types": json.loads((cut / "config.json").read_text()).get("layer_types")}
    lower = AutoModel.from_pretrained(start, num_hidden_layers=2, **layers if architecture == "modernbert" else {})
    for story, found in zip(known, stock_states(cut, known), strict=True):
        expected = lower(whole(story, return_tensors="pt").input_ids).last_hidden_state[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_a_tight_limit_keeps_the_commonest_tokens_and_their_logits(text, saved, wide_tokenizers, tmp_path, kind):
    whole = wide_tokenizers[kind]
    start = saved(tokenizer=whole)
    loose = StartModels.load(settings := small(text, init_from=start, keep_tokens=len(whole) - 1)).with_corpus(settings)
    limit = len(loose[0].tokenizer) - 10
    untrained(text, tmp_path / "run", init_from=start, keep_tokens=limit)
    trimmed = AutoTokenizer.from_pretrained(tmp_path / "run/generator")
    assert (len(trimmed) <= limit, trimmed.tokenize("the the")) == (True, whole.tokenize("the the"))
    assert trimmed.unk_token_id not in trimmed(" ".join(stories(20))).input_ids
    kept = whole.convert_tokens_to_ids(trimmed.convert_ids_to_tokens(range(len(trimmed))))
    found, expected = (
        AutoModelForMaskedLM.from_pretrained(folder)(tokenizer("the the", return_tensors="pt").input_ids).logits
        for folder, tokenizer in ((tmp_path / "run/generator", trimmed), (start, whole))
    )
    torch.testing.assert_close(found, expected[..., kept], atol=1e-4, rtol=1e-4)


def test_what_cannot_be_cut_is_refused_before_training(text, corpus, saved, wide_tokenizers, tmp_path):
    (tmp_path / "little.txt").write_text("\n".join([*stories(4), OTHER_WORDS]))
    (tmp_path / "greek.txt").write_text("\n".join(f"{GREEK} {number}" for number in range(200)), encoding="utf-8")
    start, wide = saved(), saved(name="wide", tokenizer=wide_tokenizers["wordpiece"])
    cases = {
        "more than the 3 layers": {"init_from": start, "keep_layers": 4},
        "more than the 32 of": {"init_from": start, "keep_neurons": 33},
        "is too few": {"init_from": wide, "keep_tokens": 32},
        "is prepared": {"init_from": start, "keep_tokens": 100, "corpus": corpus},
        "too small to trim": {"init_from": wide, "keep_tokens": 200, "corpus": tmp_path / "little.txt"},
        "cannot read this corpus": {"teacher": start, "corpus": tmp_path / "greek.txt"},
        "cuts a trained encoder": {"keep_layers": 1},
        "Leave out --init-from": {"teacher": start, "init_from": wide},
        "learns only from a teacher": {"init_from": start, "courses": "spans"},
        "distil needs": {"teacher": start, "courses": "neighbours"},
    }
    for message, changes in cases.items():
        with pytest.raises(InputError, match=message):
            pretrain_encoder(PretrainSettings(**{"corpus": text, "out": tmp_path / "run"} | changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("schedule", ["full", "mixed"])
def test_the_fast_path_has_the_references_losses_and_gradients(corpus, saved, schedule):
    changes = {"teacher": saved(), "keep_layers": 2, "courses": "rtd,std,itd", "schedule": schedule, "dropout": 0}
    stepper = stepper_of(small(corpus, **changes))
    stage, reference = stepper.stage, Reference(stepper.stage.model)
    expected = reference.losses(stage.batch(range(6), 0), retried=())
    sum(weight * expected[name] for name, weight in stage.loss_weights.items()).backward()
    found = stepper.engine.accumulate([stage.batch(range(2), 0), stage.batch(range(2, 6), 0)], measure=True).metrics()
    assert found["loss/distil"] == pytest.approx(expected["distil"].item(), rel=1e-4)
    for name, gradient in stepper.engine.gradients().items():
        assert not name.startswith("teacher.")
        torch.testing.assert_close(gradient, reference.weights[name].grad, rtol=1e-3, atol=2e-4, msg=name)


@pytest.mark.parametrize(("architecture", "course"), [("bert", "spans"), ("mpnet", "mlm"), ("deberta-v2", "spans")])
def test_a_lone_students_teacher_reads_each_clean_document_alone(corpus, saved, architecture, course):
    start = saved(architecture, num_hidden_layers=4)
    stage = stage_of(small(corpus, teacher=start, keep_layers=1, courses=course))
    for weight in stage.model.eval().teacher_head.parameters():  # they start alike
        torch.nn.init.normal_(weight)
    batch, expected = stage.batch(range(3), 0), 0
    student, teacher = AutoModel.from_pretrained(start, num_hidden_layers=1), AutoModel.from_pretrained(start)
    shown = batch.views[course].corruption
    for row, documents in enumerate(shown.text.documents):
        for here in (documents == number for number in range(1, int(documents.max()) + 1)):
            ours = student(shown.text.ids[row, here][None]).last_hidden_state[0]
            theirs = teacher(shown.original[row, here][None], output_hidden_states=True)
            expected += sum(distances(ours, theirs, 2, stage.model.state_dict()))
    torch.testing.assert_close(stage.forward(batch, measure=False).losses["distil"], expected)


def test_spans_are_framed_pieces_of_the_text_in_several_lengths(corpus, saved):
    stage = stage_of(small(corpus, teacher=saved(), courses="spans", seq_len=40))
    rows, vocabulary, longest = 64, stage.vocabulary, set()
    ids = torch.full((rows, 40), vocabulary.pad_id)
    ordinary = (~vocabulary.is_special).nonzero().flatten()
    for row in range(rows):  # two documents, with every length for the first, and then padding
        first = 1 + row % 34
        ids[row, : first + 5] = torch.tensor(
            [vocabulary.cls_id, *ordinary[:first], vocabulary.sep_id, vocabulary.cls_id, ordinary[0], vocabulary.sep_id]
        )
    clean = Sequences(ids, (ids == vocabulary.cls_id).cumsum(1) * (ids != vocabulary.pad_id))
    text = stage.courses[0].corrupt(clean, Draws(np.arange(rows, dtype=np.uint64), 40)).text
    words = ~vocabulary.is_special[text.ids]
    assert torch.equal(text.real, clean.real)
    assert torch.equal(text.ids[words], clean.ids[words])
    for row, documents in zip(text.ids, text.documents, strict=True):
        spans = [row[documents == number] for number in range(1, int(documents.max()) + 1)]
        for span in spans:
            assert (span[0], span[-1]) == (vocabulary.cls_id, vocabulary.sep_id)
            assert len(span) > 2
            assert not vocabulary.is_special[span[1:-1]].any()
        longest |= {len(spans[0])} if len(spans) > 2 else set()
    assert {8, 16} <= longest <= {8, 16, 32}


def test_the_estimates_count_the_teachers_pass_and_no_logits(corpus, saved, monkeypatch):
    monkeypatch.setattr("multicourse.models.fused.DTYPES", ())  # PyTorch counts only its own kernels
    start = saved(hidden_size=128, intermediate_size=256, num_hidden_layers=4)
    stage = stage_of(settings := small(corpus, teacher=start, keep_layers=2, courses="spans", recipe="default"))
    with FlopCounterMode(display=False) as counter:
        sum(stage.forward(stage.batch(range(4), 0), measure=False).losses.values()).backward()
    expected = operations_per_token(stage.model.blueprint, stage.settings) * 4 * settings.seq_len
    assert counter.get_total_flops() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("dropout", [None, 0.2])
def test_a_student_has_no_dropout_unless_asked_and_keeps_its_teachers_for_fine_tuning(corpus, saved, dropout):
    stage = stage_of(small(corpus, teacher=saved(hidden_dropout_prob=0.3), courses="mlm", dropout=dropout))
    stage.model.train()
    first, second = (stage.forward(stage.batch(range(3), 0), measure=False).losses["distil"] for _ in range(2))
    assert (first == second) == (dropout is None)
    assert stage.model.blueprint.encoder.hidden_dropout_prob == (dropout or 0.3)


def test_a_student_learns_without_its_course(corpus, saved):
    stepper = stepper_of(
        small(corpus, teacher=saved("modernbert"), keep_layers=1, recipe="default", courses="mlm", skip_losses="mlm")
    )
    stepper.engine.accumulate([stepper.stage.batch(range(4), 0)])
    assert stepper.stage.loss_weights == {"rep": 3, "distil": 10}
    assert stepper.engine.gradients()["generator.model.layers.0.attn.Wqkv.weight"].any()


@pytest.mark.parametrize("rows", [pairs, prices])
def test_a_cut_encoder_is_fine_tuned_on_its_mean_state(text, saved, tmp_path, rows):
    files, start = {"train": write_rows(tmp_path / "rows.jsonl", rows(40)), "steps": 1}, saved()
    cut = untrained(text, tmp_path / "run", init_from=start, keep_layers=1)
    for name, model in (("whole", start), ("cut", cut)):
        finetune_model(FinetuneSettings.load(model=model, **files, out=tmp_path / name))
        assert is_pooled_export(str(tmp_path / name / "model")) == (name == "cut")


def test_a_student_nears_its_teacher_and_says_whose_it_is(text, saved, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("multicourse.pretrain.guard._worse", lambda *_: [])  # a random teacher improves nothing
    start, run = saved(name="wise"), tmp_path / "run"
    Pooling.mean(16, 40).write(start)
    (start / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    write_labelled(tmp_path / "check.csv")
    options = {"steps": 40, "lr": 5e-3, "eval_every": 10, "eval_sequences": 8, "check": tmp_path / "check.csv"}
    summary = pretrain_encoder(PretrainSettings(teacher=start, keep_layers=1, corpus=text, out=run, **options))
    losses = [
        line["eval/loss/distil"] for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()[1:])
    ]
    assert losses[-1] < 0.9 * losses[0]
    sizes = [AutoModel.from_pretrained(folder).num_parameters() for folder in (run / "encoder", start)]
    assert summary["teacher"]["comparison"]["weights"] == sizes
    assert len(summary["teacher"]["comparison"]["check"]) == 2
    assert "relative speed" in capfd.readouterr().err
    card = (run / "encoder/README.md").read_text()
    assert ("`wise`" in card, "apache-2.0" in card, str(tmp_path) in card) == (True, True, False)
    assert Pooling.read(str(run))
    assert not (run / "generator").exists()  # its head was never trained
    export_checkpoint(ExportSettings(run=run, out=tmp_path / "trained"))
    cut, blend, trained = (
        AutoModel.from_pretrained(folder).encoder.layer[0].attention.self.query.weight
        for folder in (start, run / "encoder", tmp_path / "trained/encoder")
    )
    assert not torch.allclose(cut, trained, atol=1e-3)
    torch.testing.assert_close(blend, (cut + trained) / 2)


def test_a_students_ingredients_make_a_soup(corpus, saved, tmp_path):
    pretrain_encoder(small(corpus, teacher=saved(), courses="rtd,std", steps=2, out=tmp_path / "run"))
    train_ingredients(IngredientsSettings(from_=tmp_path / "run", only="re-rtd,re-std", steps=1, out=tmp_path / "each"))
    assert "cut from `start`" in (tmp_path / "each/re-rtd/encoder/README.md").read_text()
    make_soup(SoupSettings(models=tmp_path / "each", method="greedy", out=tmp_path / "soup"))
    assert AutoModel.from_pretrained(tmp_path / "soup").config.num_hidden_layers == 2


def test_a_run_with_a_teacher_resumes_exactly_once_the_teacher_is_gone(text, saved, wide_tokenizers, tmp_path):
    start = saved(tokenizer=wide_tokenizers["unigram"])
    settings = PretrainSettings(
        teacher=start, keep_tokens=len(wide_tokenizers["unigram"]) - 1, corpus=text, steps=4, eval_every=1
    )
    pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    with stop_after(2):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    report = write_report(ReportSettings(runs=tmp_path / "parts", out=tmp_path / "page.html"))
    assert "held-out loss has gone from" in (tmp_path / "page.html").read_text(encoding="utf-8"), report
    start.rename(tmp_path / "gone")
    pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.launch
@pytest.mark.parametrize(
    ("courses", "engine"), [("rtd,std,itd", []), ("spans", []), ("spans", ["--deepspeed", "zero3"])]
)
def test_two_ranks_learn_from_a_teacher_as_one_does(corpus, saved, tmp_path, courses, engine):
    changes = {"teacher": saved(), "keep_layers": 1, "courses": courses, "batch_size": 5, "steps": 3, "dropout": 0}
    on_two_ranks(["pretrain", *small_flags(corpus, **changes, out=tmp_path / "two"), *engine])
    pretrain_encoder(small(corpus, **changes, out=tmp_path / "one"))
    assert_same_training(tmp_path / "two", tmp_path / "one")
