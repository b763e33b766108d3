"""One forward pass of all courses: generate, discriminate, regenerate and rediscriminate.

Each of the four calls its network once, on the texts of all courses side by side. Losses are sums, which the engine
divides by `batch.counts`. tests/reference.py states the same method for one document at a time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from multicourse.courses.auxiliary import EncoderPass
from multicourse.courses.course import NO_TOKEN
from multicourse.courses.curriculum import AUXILIARY_LOSSES, correction_name
from multicourse.courses.losses import detection_loss, vocabulary_loss
from multicourse.courses.notebook import Notebook
from multicourse.courses.sequences import Sequences
from multicourse.courses.spans import Spans
from multicourse.courses.views import Selection, ViewGroup, gather, join, parts, union
from multicourse.models.packed import vocabulary_logits
from multicourse.pretrain.batch import CourseBatch, Decisions
from multicourse.pretrain.model.networks import Networks

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Generated:
    losses: Losses = field(default_factory=dict)
    filled: dict[str, Tensor] = field(default_factory=dict)  # by course: its text, with the generator's samples
    correct: dict[str, Tensor] = field(default_factory=dict)  # by course, if measured: how many best guesses were right


@dataclass(frozen=True)
class Detected:
    losses: Losses = field(default_factory=dict)
    logits: dict[str, Tensor] = field(default_factory=dict)  # by course
    notebooks: dict[str, Notebook] = field(default_factory=dict)  # by course


@dataclass(frozen=True)
class CourseOutput:
    losses: Losses
    generated: Generated
    detected: Detected

    @property
    def decisions(self) -> Decisions:
        flagged = {name: notebook.flagged for name, notebook in self.detected.notebooks.items()}
        return Decisions(self.generated.filled, flagged)


def course_losses(networks: Networks, batch: CourseBatch, *, measure: bool = False) -> CourseOutput:
    if Spans.name in batch.groups:  # nothing is generated or detected
        text = batch.groups[Spans.name].text
        return CourseOutput(_auxiliary_losses(networks, batch, text, networks.encode(text)), Generated(), Detected())
    generated = generate(networks, batch, measure=measure)
    detected = discriminate(networks, batch, generated.filled)
    losses = generated.losses | detected.losses
    if batch.retried is None:
        # Until self-correction starts its losses are zero. They have a gradient, in case there is no other loss.
        zero = 0 * next(iter(detected.logits.values())).float().sum()
        losses = dict.fromkeys(batch.weights, zero) | losses
    else:
        notebooks = {name: replace(each, real=each.real & batch.retried) for name, each in detected.notebooks.items()}
        losses |= regenerate(networks, batch, notebooks)
        losses |= rediscriminate(networks, batch, notebooks, generated.filled, detected.logits)
    return CourseOutput(losses, generated, detected)


def generate(networks: Networks, batch: CourseBatch, *, measure: bool = False) -> Generated:
    """The generator predicts the original tokens at the chosen positions, and its samples fill them in."""

    def trains_generator(group: ViewGroup) -> bool:
        has_loss = any(batch.weights.get(view.course.generator_loss or "") for view in group)
        return has_loss or networks.blueprint.sharing == "whole"

    groups = batch.groups.values()
    trained = _generate(networks, batch, [group for group in groups if trains_generator(group)], measure)
    with torch.no_grad():  # a separate call, so that texts such as itd's cost no backward pass
        rest = _generate(networks, batch, [group for group in groups if not trains_generator(group)], measure)
    return Generated(trained.losses | rest.losses, trained.filled | rest.filled, trained.correct | rest.correct)


def _generate(networks: Networks, batch: CourseBatch, groups: list[ViewGroup], measure: bool) -> Generated:
    output = Generated()
    if not groups:
        return output
    selections = [Selection.from_mask(group.text, group.chosen, group.capacity) for group in groups]
    (text, wanted), labels = join(selections), _labels(groups, selections)
    if batch.auxiliary and networks.blueprint.sharing == "whole":  # the encoder's one pass serves all losses
        states = networks.encode(text)
        logits = vocabulary_logits(networks.generator, states.flatten(0, 1).index_select(0, wanted))
        output.losses.update(_auxiliary_losses(networks, batch, text, states))
    else:
        logits = networks.predict(text, wanted)
    uniforms = gather(selections, (group.uniforms for group in groups))
    losses, samples = vocabulary_loss(logits, labels, uniforms, batch.temperature, compile=networks.execution.compile)
    is_correct = logits.argmax(dim=1) == labels if measure else None

    for group, selection, part in zip(groups, selections, parts(selections), strict=True):
        filled = selection.positions.written(group.text.ids, samples[part])
        for view in group:
            chosen, loss = selection.read(view.corruption.chosen), view.course.generator_loss
            output.filled[view.name] = batch.replay.filled.get(view.name, filled)
            if loss and loss in batch.weights:
                output.losses[loss] = (losses[part] * chosen).sum()
            if loss and is_correct is not None:
                output.correct[view.name] = (is_correct[part] & chosen).sum()
    return output


def discriminate(networks: Networks, batch: CourseBatch, filled: Mapping[str, Tensor]) -> Detected:
    """The discriminator says of each token whether it was tampered with. Its hits and misses make the notebooks."""
    output = Detected()
    if not (groups := batch.groups_of(lambda course: course.detects)):
        return output
    text = Sequences.join([group.text.with_ids(filled[group.name]) for group in groups])
    states = networks.encode(text)

    for group, group_states in zip(groups, states.chunk(len(groups)), strict=True):
        for name, view in group.views.items():
            logits = networks.heads.head_for(name)(group_states)
            labels = view.course.tampered(view.corruption, filled[group.name])
            output.logits[name] = logits
            output.notebooks[name] = Notebook(view.loss_mask, labels, batch.replay.flagged.get(name, logits > 0))
            if name in batch.weights:
                output.losses[name] = detection_loss(logits, labels, view.loss_mask)
    output.losses.update(_auxiliary_losses(networks, batch, text, states))
    return output


def _auxiliary_losses(networks: Networks, batch: CourseBatch, text: Sequences, states: Tensor) -> Losses:
    encoded = EncoderPass(networks.discriminator, text, states, networks.execution.compile, networks.teachers_states)
    return {
        name: AUXILIARY_LOSSES[name].loss(networks.auxiliary_head(name), encoded, targets)
        for name, targets in batch.auxiliary.items()
    }


def regenerate(networks: Networks, batch: CourseBatch, notebooks: Mapping[str, Notebook]) -> Losses:
    """The generator tries again where the discriminator caught it (pos4), in text that is otherwise clean."""
    if not (groups := batch.groups_of(lambda course: batch.corrects(course.generator_loss))):
        return {}
    selections = []
    for group in groups:
        ids = torch.where(group.original == NO_TOKEN, group.text.ids, group.original)  # an insertion stays a mask
        for view in group:
            again = view.course.regeneration_input(view.corruption, notebooks[view.name].caught)
            ids = torch.where(view.loss_mask, again, ids)
        caught = union(notebooks[name].caught for name in group.views)
        rows = batch.rows_to_reread(caught)
        selections.append(Selection.from_mask(group.text.with_ids(ids), caught, group.second_capacity, rows))

    logits = networks.predict(*join(selections))
    losses = vocabulary_loss(logits, _labels(groups, selections), compile=networks.execution.compile).losses
    return {
        correction_name(view.course.generator_loss): (losses[part] * selection.read(notebooks[view.name].caught)).sum()
        for group, selection, part in zip(groups, selections, parts(selections), strict=True)
        for view in group
    }


def rediscriminate(
    networks: Networks,
    batch: CourseBatch,
    notebooks: Mapping[str, Notebook],
    filled: Mapping[str, Tensor],
    first_logits: Mapping[str, Tensor],
) -> Losses:
    """The discriminator tries again where it was wrong (pos2 and pos3), with the tokens that it caught put right."""
    if not (groups := batch.groups_of(lambda course: batch.corrects(course.name))):
        return {}
    selections, reusable_rows = [], []
    for group in groups:
        ids = filled[group.name]
        for name in group.views:
            ids = notebooks[name].rediscrimination_input(ids, group.original)
        # Without dropout, a row in which nothing was put right would get its first logits again.
        reusable = (ids == filled[group.name]).all(dim=1, keepdim=True) & networks.encoder_is_deterministic
        to_reread = union(notebooks[name].misjudged for name in group.views) & ~reusable
        capacity = to_reread.numel() if group.capacity else None  # any token may be misjudged
        rows = batch.rows_to_reread(to_reread)
        selections.append(Selection.from_mask(group.text.with_ids(ids), to_reread, capacity, rows))
        reusable_rows.append(reusable)

    losses, states = {}, networks.encode(*join(selections))
    for group, selection, reusable, part in zip(groups, selections, reusable_rows, parts(selections), strict=True):
        for name in group.views:
            labels, misjudged = notebooks[name].tampered, notebooks[name].misjudged
            logits = networks.heads.head_for(name)(states[part])
            reused = detection_loss(first_logits[name], labels, misjudged & reusable)
            reread = detection_loss(logits, selection.read(labels), selection.read(misjudged & ~reusable))
            losses[correction_name(name)] = reused + reread
    return losses


def _labels(groups: list[ViewGroup], selections: list[Selection]) -> Tensor:
    """The original tokens. An insertion has none, and no loss reads the 0 that stands in for it."""
    return gather(selections, (group.original for group in groups)).clamp(min=0)
