"""`multicourse.load_predictor`: what `predict` would write, for inputs in memory."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from multicourse.errors import InputError
from multicourse.finetune.model.vectors import VECTOR
from multicourse.finetune.predict.inference import choose_inference_config, set_up
from multicourse.finetune.predict.settings import PredictorSettings
from multicourse.finetune.task.examples import Example
from multicourse.io.text import is_unicode


def load_predictor(model: str | os.PathLike[str], **options: Any) -> "Predictor":
    """Load a task model, an encoder, or an export of either. The keywords are `predict`'s options for the model.

    >>> load_predictor("runs/reviews", threshold=0.8)(["The soup was superb."])
    [{'prediction': 'good', 'confidence': 0.97}]
    """
    return Predictor(PredictorSettings.load(model=model, **options))


class Predictor:
    """A loaded model. A call changes nothing in it, so threads may share one."""

    def __init__(self, settings: PredictorSettings) -> None:
        stored, self._task, labels, self._columns = set_up(settings)
        self._model = stored.load(choose_inference_config(settings, stored, self._task), labels, settings.precision)
        self._batch_size, self._text_count = settings.batch_size, self._task.spec.text_count or len(self._task.text)
        self.kind, self.labels = VECTOR if stored.prompting else self._task.kind, list(dict.fromkeys(labels))

    def __call__(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """Each input is a text, a pair, a dict such as {"question": ..., "context": ...}, or the words to tag."""
        if isinstance(inputs, str | Mapping) or hasattr(inputs, "columns") or not isinstance(inputs, Iterable):
            raise InputError(f"A predictor takes a list of inputs, even of one, and not a {type(inputs).__name__}.")
        examples = [self._example(number, item) for number, item in enumerate(inputs)]
        predictions = self._model.predict(examples, self._batch_size)[0] if examples else []
        return list(map(self._columns.cells, predictions))

    def _example(self, number: int, item: Any) -> Example:
        spec, count = self._task.spec, self._text_count
        if isinstance(item, Mapping):
            cells = self._named_cells(item)
        else:
            cells = list(item) if isinstance(item, list | tuple) and spec.text_count != 1 else [item]
        strings = cells[0] if spec.text_count == 1 and cells and isinstance(cells[0], list) else cells  # its words
        is_text = all(isinstance(string, str) and is_unicode(string) for string in strings)
        if not is_text or len(cells) not in ([count] if count else [1, 2]):
            wanted = ("a text or a pair", "a text", f"a pair ({', '.join(spec.text_names)})")[count]
            raise InputError(f"Input {number} is {reprlib.repr(item)}, and this model takes {wanted}.")
        return spec.example(cells, None, self._task)

    def _named_cells(self, row: Mapping[str, Any]) -> list[Any]:
        """By the names of the columns that the model was trained on, or else by those of its kind."""
        trained = [name for choices in self._task.text for name in [name for name in choices if name in row][:1]]
        usual = self._task.spec.text_names[: self._text_count or 2]
        names = trained if trained and len(trained) == self._text_count else [name for name in usual if name in row]
        return [row[name] for name in names]
