"""One pretraining run: start or resume it in its folder, and export it once it is finished."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from multicourse.config.training import RunSettings
from multicourse.console import say, warn
from multicourse.pretrain.branch import Branch
from multicourse.pretrain.corpus.settings import TOKENIZER_RECIPE, CorpusSettings
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.export import PARTS, export_models
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.report import announce
from multicourse.pretrain.settings import EstimateSettings, PretrainSettings
from multicourse.pretrain.stage import Pretraining, compiles
from multicourse.pretrain.start import StartModels, networks_for
from multicourse.runs.folder import RunFolder
from multicourse.runs.recorder import FolderRecorder
from multicourse.train.cluster import join_cluster
from multicourse.train.layout import Layout
from multicourse.train.loop import Loop
from multicourse.train.snapshot import load_weights
from multicourse.train.stepper import Stepper

LESS_MEMORY = "Lower --micro-batch-size, or add --recompute-activations or --deepspeed zero3. The run can then resume."
# The corpus is compared by its tokens, so it may move. The rest leave the weights as they are.
FREE_TO_CHANGE = {*RunSettings.model_fields, *CorpusSettings.model_fields, *EstimateSettings.model_fields}
FREE_TO_CHANGE = (FREE_TO_CHANGE | {"eval_sequences", "compile"}) - {"precision"}
# What a run did whose record is older than these options.
UNRECORDED = {"schedule": "full", "correction_share": 1.0, "correction_start": 0.0}


@dataclass
class SingleRun:
    settings: PretrainSettings
    corpus: Corpus
    folder: RunFolder
    branch: Branch | None = None
    interrupted: bool = False

    def train(self, networks: Networks, deadline: float) -> dict[str, Any]:
        """All ranks call this. The weights of `networks` count only for a new run that is no branch."""
        settings, corpus, folder, branch = self.settings, self.corpus, self.folder, self.branch
        layout = Layout.plan(settings)
        folder.require_same(data_record(corpus), part="data")

        with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
            cluster.require_same(
                f"{corpus.fingerprint} {folder.has_work}",
                "The machines see different corpora or run folders. Keep --out and a prepared corpus on a shared disk.",
            )
            resumed = folder.newest_snapshot(cluster) if folder.has_work else None
            if folder.has_work and not resumed:
                warn("No checkpoint is sound, so the run starts again from step 0.")
            inherited = branch.snapshot() if branch and not resumed else None
            if snapshot := resumed or inherited:
                load_weights(networks, snapshot.weights)
            elif folder.has_work:
                networks = networks_for(corpus, settings, StartModels.load(settings))

            first_position = branch.sequences_read if branch else 0
            stage = Pretraining(networks, corpus.sources, settings, first_position, compile=compiles(settings, layout))
            facts = announce(stage, corpus, layout) | {"unigram_entropy": _entropy(corpus.token_counts)}
            lineage = {"parent": branch.record(), "losses": list(stage.loss_weights)} if branch else {}
            loop = Loop(
                Stepper(stage, settings, cluster, layout),
                FolderRecorder(folder, cluster, settings.keep_checkpoints),
                resumed,
            )
            if inherited:
                loop.engine.restore(inherited)
            del snapshot, resumed, inherited

            cluster.on_main(lambda: self._open(networks, lineage))
            step = loop.position.step
            say(f"Resuming {folder.path} after step {step}." if step else f"Writing to {folder.path}")
            summary = loop.run(deadline) | facts | lineage
            self.interrupted = loop.interrupted
            cluster.on_main(lambda: self._close(summary))
        return summary

    def _open(self, networks: Networks, lineage: dict[str, Any]) -> None:
        if not self.folder.has_work:
            record = {"stage": "pretrain", "settings": _decisive(self.settings), "data": data_record(self.corpus)}
            self.folder.start_afresh(record | lineage, products=PARTS)
            networks.blueprint.save(self.folder.path)
        self.folder.write_config(self.settings)

    def _close(self, summary: dict[str, Any]) -> None:
        if summary["finished"]:
            export_models(self.folder.path, summary["steps"], self.folder.path)
        self.folder.write_summary(summary)


def require_same_settings(folder: RunFolder, settings: PretrainSettings) -> None:
    folder.require_same(_decisive(settings), unrecorded=UNRECORDED)


def _decisive(settings: PretrainSettings) -> dict[str, Any]:
    """The settings that decide the result."""
    chosen = settings.model_dump(exclude=FREE_TO_CHANGE - TOKENIZER_RECIPE)  # a resumed run reuses its tokenizer
    return chosen | settings.canonical_courses()


def data_record(corpus: Corpus) -> dict[str, Any]:
    return {"corpus": corpus.fingerprint, "set of corpus weights": [source.weight for source in corpus.sources]}


def _entropy(token_counts: np.ndarray) -> float:
    """In nats: the `mlm` loss of a generator that knows only how common each token is."""
    shares = token_counts[token_counts > 0] / token_counts.sum()
    return float(-(shares * np.log(shares)).sum())
