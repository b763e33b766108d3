"""`multicourse export`. An export is made in a scratch folder, and takes its place once it has been checked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from multicourse.console import say
from multicourse.errors import InputError
from multicourse.export.onnx_graph import export_onnx
from multicourse.export.sentence_encoder import export_sentence_encoder
from multicourse.export.settings import ExportSettings
from multicourse.finetune.model import onnx_model
from multicourse.io.atomic import new_file, removed_if_empty
from multicourse.io.ledger import PARTIAL_SUFFIX, Ledger, files_below, recording
from multicourse.models.pooling import MODULES
from multicourse.pretrain.export import export_step
from multicourse.runs.folder import is_run
from multicourse.train.launcher import world_size


def export_checkpoint(settings: ExportSettings) -> dict[str, Any]:
    """Write a model in a `format` for serving, or else the encoder and the generator of a pretraining checkpoint."""
    if not (settings.format and settings.out):
        return export_step(settings.run, settings.step, settings.out, settings.overwrite)
    if world_size() > 1:
        raise InputError("An export is one process's work. Leave out the launcher.")
    if onnx_model.is_onnx_folder(settings.run):
        raise InputError(f"{settings.run} is already an ONNX export. Name the model that it was made from.")
    out = Path(settings.out).expanduser()
    _require_free(out, settings)
    with _replacing(out) as folder:
        if settings.format == "sentence-transformers":
            facts = export_sentence_encoder(settings.run, folder)
        else:
            facts = export_onnx(settings.run, settings.head, folder, is_int8=settings.format == "onnx-int8")
        size = sum(file.stat().st_size for file in files_below(folder))
    say(f"Exported {settings.format} to {out} ({size / 1e6:,.1f} MB).")
    return {"format": settings.format, "out": str(out), "bytes": size} | facts


def _require_free(out: Path, settings: ExportSettings) -> None:
    is_export = not is_run(out) and not Ledger(out).entries().isdisjoint([out / onnx_model.RECORD, out / MODULES])
    if out.is_file() or (any(out.glob("[!.]*")) and not is_export):
        raise InputError(f"--out {out} holds something other than such an export. Choose a new or empty folder.")
    if is_export and Path(settings.run).expanduser().resolve().is_relative_to(out.resolve()):
        raise InputError(f"--out {out} is also the model. Choose another folder.")
    if is_export and not settings.overwrite:
        raise InputError(f"{out} holds an export. Choose another --out, or pass --overwrite.")


@contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """The scratch folder lies inside `out`, which may be a disk of its own."""
    with removed_if_empty(out), tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", out) as scratch:
        yield Path(scratch)
        with recording(out) as ledger:
            ledger.remove(out)
            for file in files_below(Path(scratch)):
                (target := out / file.relative_to(scratch)).parent.mkdir(parents=True, exist_ok=True)
                with new_file(target) as partial:
                    file.rename(partial)
