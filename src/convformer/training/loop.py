"""The training loop."""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from statistics import fmean

import numpy as np
import torch
from torch import nn

from convformer.errors import InputError
from convformer.inference.model_bundle import ModelBundle
from convformer.models.attention import AttentionRule
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.record import EpochRecord
from convformer.runtime.distributed import DistributedContext
from convformer.training.batches import BatchLoader
from convformer.training.checkpointing import CheckpointWriter
from convformer.training.job import Job
from convformer.training.losses import create_loss
from convformer.training.monitor import Monitor
from convformer.training.schedules import compute_learning_rate
from convformer.training.train_step import TrainStep
from convformer.training.validation import LogitPredictor, draw_validation_overlays, validate_model

log = logging.getLogger(__name__)


def fit_model(job: Job, bundle: ModelBundle, context: DistributedContext) -> None:
    """Train from last.pt, or from the start, and keep the result of `select_best_epoch` in best.pt.

    Raises:
        InputError: If the loss or a weight becomes infinite or NaN.
    """
    run, model, trainer = job.run, bundle.model, job.config.trainer
    loader, uses_patches = BatchLoader(job.data, job.config, context), bundle.preprocessing.patches
    loss = create_loss(job.config.loss, bundle.spec.classes, job.data.has_ignore_label)
    step_count = trainer.epochs * len(loader)
    train_step = TrainStep(model, bundle.spec, trainer, context, step_count, loss)
    plan = train_step.plan
    log.info("%s", plan.format_summary())
    history = _restore_training_state(job, model, train_step) if run.last_path.exists() else []
    evaluation_bundle = replace(bundle, model=train_step.evaluation_model)
    predictor = LogitPredictor(
        evaluation_bundle.model, bundle.spec.image_size, plan.precision, plan.graph
    )
    writer = CheckpointWriter(run, context.device.type)

    with ExitStack() as stack:
        if context.is_main_process:
            run.update_record(execution=asdict(plan))
            monitor = Monitor(
                run.directory, evaluation_bundle, len(history), trainer.epochs, len(loader)
            )
            stack.enter_context(closing(monitor))
            monitor.record_hyperparameters(job.config)
        for epoch in range(len(history), trainer.epochs):
            # Seed and epoch decide all randomness, so a resumed run equals an uninterrupted one.
            generator = np.random.default_rng([job.config.seed, epoch, context.rank])
            torch.manual_seed(int(generator.integers(2**63)))
            start_time, loss_sum = time.monotonic(), torch.zeros((), device=context.device)
            train_step.objective.train()
            for step, (images, masks) in enumerate(loader.iterate_epoch(epoch)):
                progress = (epoch + step / len(loader)) / trainer.epochs
                learning_rate = compute_learning_rate(trainer, progress)
                loss_sum += train_step.train_batch(images, masks, learning_rate)
                if context.is_main_process:
                    monitor.record_step(learning_rate)
            mean_loss = context.reduce_mean(loss_sum) / len(loader)
            step_seconds = (time.monotonic() - start_time) / len(loader)
            if not (math.isfinite(mean_loss) and _is_finite(model)):
                raise InputError(
                    f"The loss or a weight is not finite in epoch {epoch + 1}. The checkpoints "
                    f"in {run.directory} are unchanged. Lower trainer.learning_rate, or set "
                    "trainer.precision=float32."
                )
            if not context.is_main_process:
                continue

            _prepare_for_evaluation(evaluation_bundle.model, model)
            with torch.compiler.set_stance("force_eager"):  # or each batch size would compile
                validation = validate_model(
                    predictor, job.data, loss.eval(), trainer.micro_batch_size
                )
                record = EpochRecord(
                    epoch=epoch + 1,
                    loss=mean_loss,
                    dice=fmean(validation.class_dice.values() or [0]),
                    class_dice=validation.class_dice,
                    step_s=step_seconds,
                    seconds=time.monotonic() - start_time,
                )
                history.append(record)
                best_record = select_best_epoch(history, uses_patches)
                if best_record is record and job.data.split.validation:
                    overlays = draw_validation_overlays(predictor, job.data)
                    monitor.record_overlays(overlays, record.epoch)
            if best_record is record:
                writer.set_best(evaluation_bundle.to_checkpoint() | {"epoch": epoch + 1})
            state = bundle.to_checkpoint() | train_step.state_dict()
            writer.save_if_due(state, history, is_final=epoch + 1 == trainer.epochs)
            monitor.record_epoch(record, best_record, validation.loss)
    if context.is_main_process:
        run.update_record(
            history=history,
            best_epoch=select_best_epoch(history, uses_patches).epoch,
            train_seconds=sum(record.seconds for record in history),
        )


def select_best_epoch(history: list[EpochRecord], uses_patches: bool = False) -> EpochRecord:
    """The first epoch with the highest validation Dice.

    If no epoch's is above 0, as without a validation split, it is the last epoch. So it is with
    patches, whose Dice misses most false positives and would favour an early epoch.
    """
    best_record = max(history, key=lambda record: record.dice)
    return best_record if best_record.dice > 0 and not uses_patches else history[-1]


def _restore_training_state(job: Job, model: nn.Module, train_step: TrainStep) -> list[EpochRecord]:
    checkpoint = load_checkpoint(job.run.last_path)
    model.load_state_dict(checkpoint["weights"])
    train_step.load_state_dict(checkpoint)
    log.info("Resuming after epoch %d", len(checkpoint["history"]))
    return list(map(EpochRecord.model_validate, checkpoint["history"]))


def _prepare_for_evaluation(evaluation_model: nn.Module, training_model: nn.Module) -> None:
    evaluation_model.eval()
    for rule, source in zip(evaluation_model.modules(), training_model.modules(), strict=True):
        if isinstance(rule, AttentionRule) and isinstance(source, AttentionRule):
            rule.prepare_for_evaluation(source)


def _is_finite(model: nn.Module) -> bool:
    return bool(torch.stack([x.isfinite().all() for x in model.state_dict().values()]).all())
