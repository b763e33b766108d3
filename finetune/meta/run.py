"""What a meta-learning run is, whether its tasks are data sets or episodes."""

from multicourse.config.training import TrainingSettings
from multicourse.errors import InputError
from multicourse.finetune.meta.learner import inner_precision
from multicourse.finetune.meta.outer import Outer, with_rates
from multicourse.finetune.meta.settings import MetaSettings
from multicourse.finetune.multitask.encoder_run import EncoderRun
from multicourse.finetune.multitask.shared_encoder import SharedEncoder
from multicourse.train.cluster import world_size
from multicourse.train.layout import Layout


def layout_of(settings: MetaSettings) -> Layout:
    """To the loop, a step's tasks are its batch, and each is a micro-batch."""
    if settings.tasks_per_step % (ranks := world_size()):
        raise InputError(f"--tasks-per-step {settings.tasks_per_step} should be a multiple of the {ranks} processes.")
    devices = {"deepspeed": settings.deepspeed, "precision": inner_precision(settings.precision)}
    layout = Layout.plan(TrainingSettings.load(**devices, batch_size=settings.tasks_per_step, micro_batch_size=1))
    if layout.zero_stage == 3:
        raise InputError(
            "ZeRO-3 splits the weights, and an inner loop needs them whole. Use --deepspeed zero2 or zero1."
        )
    return layout


class MetaRun(EncoderRun):
    command, unit = "meta", "tasks"
    settings: MetaSettings

    def model(self) -> SharedEncoder:
        return with_rates(super().model(), self.settings)

    def outer(self, steps_per_epoch: float) -> tuple[Outer, TrainingSettings, Layout]:
        training = self.loop_settings(steps_per_epoch, batch_size=self.settings.tasks_per_step, micro_batch_size=1)
        layout = layout_of(self.settings)
        return Outer(self.model(), self.settings.replace(lr=training.lr), layout.precision), training, layout
