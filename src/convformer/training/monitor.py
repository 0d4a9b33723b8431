"""A run's progress: the log with the remaining time, and TensorBoard."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams
from tqdm import tqdm

from convformer.config.schema import RunConfig
from convformer.inference.model_bundle import ModelBundle
from convformer.models.attention import AttentionRule
from convformer.runs.identity import EXECUTION_ONLY_KEYS, IDENTITY_GROUPS
from convformer.runs.record import EpochRecord

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 60  # the longest time between two lines of a log file
LONG_RUN_SECONDS = 2 * 3600  # for a longer run on a CPU, the log suggests faster settings
BEST_DICE_TAG = "best/validation_dice"  # it sorts first among the metrics of TensorBoard's HParams


class Monitor:
    """Reports a run of `epoch_count` epochs, of which `start_epoch` were already trained."""

    def __init__(
        self,
        run_directory: Path,
        bundle: ModelBundle,
        start_epoch: int,
        epoch_count: int,
        steps_per_epoch: int,
    ) -> None:
        self._bundle, self._epoch_count, self._steps_per_epoch = (
            bundle,
            epoch_count,
            steps_per_epoch,
        )
        self._writer: Any = SummaryWriter(run_directory / "tensorboard", purge_step=start_epoch + 1)
        self._bar = tqdm(total=steps_per_epoch, unit="step", leave=False, disable=None)
        self._start_step = self._step_count = start_epoch * steps_per_epoch
        self._start_time = self._last_log_time = time.monotonic()
        self._learning_rate_sum = 0.0  # over the current epoch

    def record_hyperparameters(self, config: RunConfig) -> None:
        """Write the settings that decide the result, by dotted key, for the HParams dashboard."""
        values = config.to_dict()
        settings = {"seed": config.seed, "tag": config.tag or ""} | {
            f"{group}.{key}": value if isinstance(value, int | float | str) else str(value)
            for group in IDENTITY_GROUPS
            for key, value in values[group].items()
            if f"{group}.{key}" not in EXECUTION_ONLY_KEYS
        }
        # An experiment summary would limit the dashboard to the columns of one arbitrary run.
        _, session_start, _ = hparams(settings, {})
        self._writer.file_writer.add_summary(session_start)

    def record_step(self, learning_rate: float) -> None:
        """Count one training step."""
        self._learning_rate_sum += learning_rate
        self._step_count += 1
        now = time.monotonic()
        if self._step_count == self._start_step + 1:  # the first step includes the warm-up
            self._start_time = now
            return
        epoch, step = divmod(self._step_count - 1, self._steps_per_epoch)
        remaining = self._format_remaining_time()
        self._bar.n = step
        self._bar.set_description(
            f"epoch {epoch + 1}/{self._epoch_count}, {remaining}", refresh=False
        )
        self._bar.update()
        if self._step_count == self._start_step + 2 and self._bundle.device.type == "cpu":
            if self._estimate_remaining_seconds() > LONG_RUN_SECONDS:
                log.info(
                    "On this CPU: %s, at %.1f s a step. "
                    "A GPU is far faster, and scale=compact takes minutes.",
                    *(remaining, now - self._start_time),
                )
        elif self._bar.disable and now - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            log.info(
                "epoch %d, step %d/%d, %s", epoch + 1, step + 1, self._steps_per_epoch, remaining
            )

    def record_epoch(
        self, record: EpochRecord, best_record: EpochRecord, validation_loss: float | None
    ) -> None:
        """Log an epoch. `validation_loss` is None if there is no validation split."""
        self._bar.reset()
        self._bar.clear()
        self._last_log_time = time.monotonic()
        scalars = {
            "train/loss": record.loss,
            "train/learning_rate": self._learning_rate_sum / self._steps_per_epoch,
        }
        self._learning_rate_sum = 0.0
        summary = f"epoch {record.epoch}/{self._epoch_count}  loss {record.loss:.4f}"
        if validation_loss is not None:
            marker = "*" if best_record is record else " "
            summary += f"  validation Dice {100 * record.dice:.2f}{marker}"
            scalars |= {"validation/loss": validation_loss, "validation/dice": record.dice}
            scalars |= {f"validation/dice_{name}": dice for name, dice in record.class_dice.items()}
            scalars[BEST_DICE_TAG] = best_record.dice
        log.info("%s  %s", summary, self._format_remaining_time())
        rules = (m for m in self._bundle.model.modules() if isinstance(m, AttentionRule))
        for layer, rule in enumerate(rules, 1):
            for name, values in rule.get_diagnostics().items():
                for head, value in enumerate(values.tolist(), 1):
                    scalars[f"{name}/layer{layer}_head{head}"] = value
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, record.epoch)
        self._writer.flush()

    def record_overlays(self, overlays: np.ndarray, epoch: int) -> None:
        """Write an RGB image of validation slices."""
        tag = "validation/truth_and_prediction"
        self._writer.add_image(tag, overlays, epoch, dataformats="HWC")

    def close(self) -> None:
        """Close the progress bar and the event file."""
        self._bar.close()
        self._writer.close()

    def _estimate_remaining_seconds(self) -> float:
        timed_step_count = max(1, self._step_count - self._start_step - 1)
        step_seconds = (time.monotonic() - self._start_time) / timed_step_count
        return step_seconds * (self._epoch_count * self._steps_per_epoch - self._step_count)

    def _format_remaining_time(self) -> str:
        return f"{tqdm.format_interval(self._estimate_remaining_seconds())} left"
