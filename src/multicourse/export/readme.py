"""An ONNX export's README, whose example needs neither torch nor this package."""

from collections.abc import Sequence

from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.model.base import StoredModel
from multicourse.finetune.model.onnx_model import UNPOOLED, fixed_inputs

README = """\
# {title}

This is a model in ONNX, with {weights} weights, which multicourse exported.
{scores}
Run this in the model's folder, after `pip install onnxruntime tokenizers`.

```python
import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

with open("onnx.json", encoding="utf-8") as file:
    about = json.load(file)
session = onnxruntime.InferenceSession("model.onnx")
tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation({seq_len})
tokenizer.encode_special_tokens = True  # "[SEP]" in a text is only text


def predict({arguments}):
    tokens = tokenizer.encode({encoded})
    inputs = {{"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask]{further}}}
    output = session.run(["{output}"], inputs)[0][0]
{answer}


print(predict({sample}))
```

{differences}
"""
SAMPLES = ('"The soup in Oslo was superb."', '"Where was the soup superb?", "The soup in Oslo was superb."')
CUTS = "The example cuts an input at {seq_len} tokens."
WINDOWS = " `multicourse predict` and `load_predictor` read a longer one in windows."
VECTOR = "return output"
# From an output to an answer, by transformers' name for the head and its problem type.
ANSWERS = {
    ("SequenceClassification", "single_label_classification"): """\
chances = np.exp(output - output.max()) / np.exp(output - output.max()).sum()
return about["labels"][chances.argmax()], float(chances.max())""",
    ("SequenceClassification", "multi_label_classification"): """\
chances = 1 / (1 + np.exp(-output))
return [about["labels"][at] for at in np.argsort(-chances) if chances[at] > {threshold}]""",
    ("SequenceClassification", "regression"): "return float(output[0]{clipped})",
    ("TokenClassification", None): """\
tags = [about["labels"][at] for at in output.argmax(1)]
{tagged}""",
    ("QuestionAnswering", None): """\
inside = np.flatnonzero([part == 1 for part in tokens.sequence_ids])
spans = [(first, last) for first in inside for last in inside if 0 <= last - first < {longest_answer}]
first, last = max(spans, key=lambda span: output[span[0], 0] + output[span[1], 1]){abstains}
return second[tokens.offsets[first][0] : tokens.offsets[last][1]].strip()""",
}
TAGGED_WORDS = """\
words = [word for word in dict.fromkeys(tokens.word_ids) if word is not None]  # each is tagged at its first token
return [(text[slice(*tokens.word_to_chars(word))], tags[tokens.word_ids.index(word)]) for word in words]"""
TAGGED_TOKENS = "return [(text[start:end], tag) for (start, end), tag in zip(tokens.offsets, tags) if end > start]"
ABSTAINS = """
if output[0].sum() - output[first, 0] - output[last, 1] > {threshold!r}:
    return ""  # the context has no answer"""


def onnx_readme(stored: StoredModel, kind: Kind, is_int8: bool, scores: Sequence[str]) -> str:
    """Labels and prompts are the user's text, so the example reads them from onnx.json, and none is in its code."""
    spec, config, prompting = stored.task.spec, kind.inference_config, stored.prompting
    is_pair = (spec.text_count or len(stored.task.text)) == 2
    arguments, encoded = ("text, second", "text.strip(), second") if is_pair else ("text", "text")
    further = ', "token_type_ids": [tokens.type_ids]' if kind.featurizer.uses_types else ""
    if prompting:
        arguments = 'text, prompt=about["prompting"]["prompt"]'
        encoded = "(prompt + text).lower()" if prompting.lower_cases else "prompt + text"
        if fixed_inputs(kind):
            further += f', "{UNPOOLED}": [len(tokenizer.encode(prompt).ids) - 1 if prompt else 0]'
    answer = (VECTOR if prompting else ANSWERS[spec.head, spec.problem_type()]).format(
        threshold=0.5 if config.threshold is None else float(config.threshold),
        clipped=".clip({!r}, {!r})".format(*map(float, config.bounds)) if config.bounds else "",
        tagged=TAGGED_TOKENS if config.tags_tokens else TAGGED_WORDS,
        longest_answer=int(config.max_answer_tokens),
        abstains="" if config.threshold is None else ABSTAINS.format(threshold=float(config.threshold)),
    )
    reads_windows = config.long_texts == "windows" and "overlap" in spec.options if spec.problem_type() else True
    return README.format(
        title="An encoder that gives a vector for each text" if prompting else f"A model for {spec.name}",
        weights="int8" if is_int8 else "fp32",
        scores="\n" + "".join(f"- {line}\n" for line in scores) if scores else "",
        seq_len=int(config.seq_len),
        arguments=arguments,
        encoded=encoded,
        further=further,
        output="vector" if prompting else "logits",
        answer="\n".join(f"    {line}" for line in answer.splitlines()),
        sample=SAMPLES[is_pair],
        differences=CUTS.format(seq_len=config.seq_len) + (WINDOWS if reads_windows else ""),
    )
