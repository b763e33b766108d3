"""A toy encoder, and toy data for every kind of task that it can learn in a few dozen steps."""

import csv
import json
import random

import openpyxl
import torch
from transformers import AutoConfig, AutoModel, BertTokenizer

from multicourse import FinetuneSettings
from multicourse.config.settings import flag
from multicourse.finetune.data.labelled import LabelledReader, given_task
from multicourse.finetune.data.settings import ReadingSettings

MOODS = {"good": ["lovely", "superb"], "bad": ["dreadful", "awful"], "fair": ["plain", "middling"]}
FILLERS = ["the", "soup", "was", "today", "and", "quite", "our", "table", "bread", "rather", "café", "near"]
NAMES, TOWNS = ["ada", "bruno", "adabruno"], ["oslo", "lima"]
WORDS = [*(word for words in MOODS.values() for word in words), *FILLERS, "cafe", "ada", "bruno", "##bruno", *TOWNS]
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *WORDS,
    "who",
    "where",
    "?",
    ".",
    ",",
    "[",
    "]",
    "sep",
    "中",
    "文",
]
QUICK = {"precision": "fp32", "lr": 1e-2, "batch_size": 8, "dropout": 0.0, "keep_checkpoints": 3}


def toy_tokenizer():
    return BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)})


def write_encoder(folder, architecture="bert", auto_class=AutoModel, seed=0, **changes):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64, "initializer_range": 0.1}
    torch.manual_seed(seed)
    auto_class.from_config(AutoConfig.for_model(architecture, **shape | ids | sizes | changes)).save_pretrained(folder)
    toy_tokenizer().save_pretrained(folder)
    return folder


def _with(rng, *words, most=8):
    sentence = rng.choices(FILLERS, k=rng.randint(3, most))
    for word in words:
        sentence.insert(rng.randint(0, len(sentence)), word)
    return sentence


def reviews(count, seed=0):
    rng = random.Random(seed)
    moods = [list(MOODS)[number % 3] for number in range(count)]
    return [{"text": " ".join(_with(rng, rng.choice(MOODS[mood]))), "label": mood} for mood in moods]


def prices(count, seed=0):
    worth = {"bad": 20_000.5, "fair": 50_000.25, "good": 90_000.75}
    return [{"text": row["text"], "price": worth[row["label"]] + at} for at, row in enumerate(reviews(count, seed))]


def searches(count, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        query, size = " ".join(_with(rng, "where")), rng.randint(3, 5)
        hit = rng.randrange(size)
        for place in range(size):
            candidate = " ".join(_with(rng, rng.choice(TOWNS if place == hit else NAMES)))
            rows.append({"query": query, "candidate": candidate, "label": int(place == hit)})
    return rows


def tagged(count, seed=0, most=8):
    rng, tags = random.Random(seed), dict.fromkeys(NAMES, "B-PER") | dict.fromkeys(TOWNS, "B-LOC")
    sentences = [_with(rng, rng.choice(NAMES), rng.choice(TOWNS), most=most) for _ in range(count)]
    return [{"tokens": words, "tags": [tags.get(word, "O") for word in words]} for words in sentences]


def questions(count, seed=0, most=8):
    """Every third has no answer."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        towns = [rng.choice(TOWNS).title()] * (number % 3 > 0)
        context = "  " + " ".join(_with(rng, *towns, most=most)) + "."
        answers = [{"text": town, "answer_start": context.index(town)} for town in towns]
        rows.append({"id": f"q{seed}-{number}", "question": "where?", "context": context, "answers": answers})
    return rows


def pairs(count, seed=0):
    """The second text's town decides."""
    rng, labels = random.Random(seed), {"oslo": "entailment", "lima": "neutral", "ada": "contradiction"}
    words = [list(labels)[number % 3] for number in range(count)]
    texts = [(" ".join(_with(rng)), " ".join(_with(rng, word, most=4))) for word in words]
    return [
        {"premise": one, "hypothesis": two, "label": labels[word]}
        for (one, two), word in zip(texts, words, strict=True)
    ]


def intents(count, seed=0):
    """Twelve classes, each with a word of its own."""
    rng, words = (
        random.Random(seed),
        [*(word for words in MOODS.values() for word in words), *TOWNS, "ada", "bruno", "中", "文"],
    )
    return [{"text": " ".join(_with(rng, word, most=4)), "label": f"about {word}"} for word in words * (count // 12)]


def topics(count, seed=0):
    """Each of three labels has a word, and some rows have none."""
    rng, words = random.Random(seed), {"lovely": "praise", "oslo": "place", "ada": "person"}
    chosen = [[word for bit, word in enumerate(words) if number >> bit & 1] for number in range(count)]
    return [{"text": " ".join(_with(rng, *row, most=4)), "labels": [words[word] for word in row]} for row in chosen]


DATA = {
    "classification": reviews,
    "multilabel": topics,
    "regression": prices,
    "ranking": searches,
    "tagging": tagged,
    "qa": questions,
}


def write_rows(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(file, **dialect).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_tasks(folder, count, **makers):
    """A labelled file for each name, of the kind that it names unless it is given a maker."""
    return [write_rows(folder / f"{name}.jsonl", (maker or DATA[name])(count)) for name, maker in makers.items()]


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def read(path, task=None, **options):
    """The reader, and the examples of a labelled file."""
    reader = LabelledReader(ReadingSettings(**options), given_task(task))
    return reader, reader.read(reader.open([path]))


def quick(model, **changes):
    return FinetuneSettings(**QUICK | {"model": model} | changes)


def flags(**options):
    return [word for name, value in options.items() for word in (flag(name), str(value))]


GLUE_FILES = {
    "CoLA": (None, ["index", "sentence"], ["0", "1"]),
    "SST-2": (["sentence", "label"], ["index", "sentence"], ["0", "1"]),
    "MRPC": (
        ["\ufeffQuality", "#1 ID", "#2 ID", "#1 String", "#2 String"],
        ["index", "#1 String", "#2 String"],
        ["0", "1"],
    ),
    "STS-B": (["index", "sentence1", "sentence2", "score"], None, ["0.000", "4.750", "5.000"]),
    "QQP": (["id", "question1", "question2", "is_duplicate"], None, ["0", "1"]),
    "MNLI": (
        ["index", "sentence1", "sentence2", "label1", "gold_label"],
        None,
        ["neutral", "entailment", "contradiction"],
    ),
    "QNLI": (["index", "question", "sentence", "label"], None, ["entailment", "not_entailment"]),
    "RTE": (["index", "sentence1", "sentence2", "label"], None, ["entailment", "not_entailment"]),
    "WNLI": (["index", "sentence1", "sentence2", "label"], None, ["0", "1"]),
    "diagnostic": (["index", "sentence1", "sentence2", "label"], None, []),
}


def write_glue(root, rows=12):
    """GLUE's folders and columns, with toy rows whose texts open a quotation and never close it."""
    for folder, (columns, test_columns, labels) in GLUE_FILES.items():
        (root / folder).mkdir(parents=True)
        splits = ["train", "dev", "test"] if labels else ["diagnostic"]
        if folder == "MNLI":
            splits = ["train", *(f"{split}_{part}" for split in ("dev", "test") for part in ("matched", "mismatched"))]
        for seed, split in enumerate(splits):
            labelled = split.startswith(("train", "dev"))
            header = columns if labelled else test_columns or [name for name in columns[:-1] if name != "label1"]
            lines = ["\t".join(header)] if header else []
            for number, row in enumerate(reviews(rows, seed)):
                label, text = labels[number % len(labels)] if labels else "", '"' + row["text"]
                cells = dict.fromkeys(["index", "id", "#1 ID", "#2 ID"], str(number)) | {
                    "label1": "neutral",
                    "mark": "",
                }
                cells |= dict.fromkeys(["label", "gold_label", "\ufeffQuality", "score", "is_duplicate"], label)
                lines.append("\t".join(cells.get(name, text) for name in header or ["id", "label", "mark", "sentence"]))
            (root / folder / f"{split}.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root
