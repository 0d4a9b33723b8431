"""Running one job: build the model, train it, and score it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from convformer.errors import InputError
from convformer.evaluation.scoring import evaluate_cases
from convformer.inference.model_bundle import InferenceOptions, ModelBundle
from convformer.inference.postprocessing import find_connected_classes
from convformer.inference.predictor import Predictor
from convformer.models.build import (
    ModelSpec,
    build_model,
    compute_state_shapes,
    count_parameters_and_flops,
    create_model_spec,
)
from convformer.models.seam import Backbone
from convformer.runs.checkpoints import load_checkpoint
from convformer.runs.provenance import CHECKPOINT_KEY, SeenImages, collect_seen_images
from convformer.runs.record import format_current_time
from convformer.runs.scores import write_scores
from convformer.runtime.devices import describe_device, reuse_freed_memory
from convformer.runtime.distributed import DistributedContext, init_distributed_context
from convformer.runtime.environment import get_git_commit, get_versions
from convformer.training.job import Job
from convformer.training.loop import fit_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TrainingBundle(ModelBundle):
    """A bundle whose checkpoints also record the images that its weights have seen."""

    seen_images: SeenImages = field(default_factory=dict)

    @override
    def to_checkpoint(self) -> dict[str, Any]:
        return super().to_checkpoint() | {CHECKPOINT_KEY: self.seen_images}


def run_job(job: Job) -> None:
    """Continue the job from its stored state. A failure is recorded in run.json, then raised."""
    reuse_freed_memory()
    run, config = job.run, job.config
    seen_images = collect_seen_images(job.data, config.init_from, Path(config.output_root))
    with init_distributed_context(config.trainer.device) as context, ExitStack() as stack:
        if context.is_main_process:
            stack.enter_context(run.acquire_lock())
        if context.broadcast_object(job.is_complete()):
            return
        record = run.read_record()
        is_trained = context.broadcast_object(
            bool(record and record.best_epoch and run.best_path.exists())
        )
        if context.is_main_process:
            _record_start(job, context, is_trained)
            stack.enter_context(_log_to_file(run.log_path))
        try:
            if not is_trained:
                _train_model(job, context, seen_images)
            if context.is_main_process:
                _score_splits(job, context.device)
        except Exception as error:
            if context.is_main_process:
                run.update_record(status="failed", error=str(error) or repr(error))
            raise


@contextmanager
def _log_to_file(path: Path) -> Iterator[None]:
    """Append the package's log, and the traceback of any exception, to `path`."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger = logging.getLogger("convformer")
    logger.addHandler(handler)
    try:
        yield
    except BaseException:
        handler.handle(logging.makeLogRecord({"msg": "Stopped.", "exc_info": sys.exc_info()}))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()


def _record_start(job: Job, context: DistributedContext, is_trained: bool) -> None:
    run, record = job.run, job.run.read_record()
    if record and record.data.fingerprint != job.data.fingerprint and run.best_path.exists():
        raise InputError(
            f"Run directory {run.directory} has data fingerprint {record.data.fingerprint}, "
            f"expected {job.data.fingerprint}: another process wrote to it. Rerun the command."
        )
    tag = job.config.tag or (record and record.tag)
    run.write_config(job.config.to_dict() | {"tag": tag})
    job.update_record(error=None, tag=tag)
    if not is_trained:  # otherwise the record keeps describing the process that trained
        run.validation_scores_path.unlink(missing_ok=True)
        run.update_record(
            best_epoch=None,
            versions=get_versions(),
            git_commit=get_git_commit(),
            hardware={"device": describe_device(context.device), "processes": context.world_size},
        )


def _train_model(job: Job, context: DistributedContext, seen_images: SeenImages) -> None:
    config, cache = job.config, job.data.cache
    spec = create_model_spec(config, cache.preprocessing.channels, len(cache.classes) + 1)
    parameter_count, flop_count = count_parameters_and_flops(spec)
    if context.is_main_process:
        job.run.update_record(parameters=parameter_count, flops=flop_count)
    log.info(
        "%s\n%s parameters, %.1f GFLOPs a slice, on %s; patients: %d train, %d validation, %d test",
        *(job.run.directory, f"{parameter_count:,}", flop_count / 1e9),
        *(describe_device(context.device), *map(len, job.data.split)),
    )
    torch.manual_seed(config.seed)
    model = build_model(spec)
    if not job.run.last_path.exists():
        if config.init_from:
            _load_initial_weights(Path(config.init_from), model, spec)
        elif config.pretrained:
            model.load_pretrained(config.pretrained)
    options = _create_inference_options(job)
    bundle = _TrainingBundle(model, spec, cache.preprocessing, cache.classes, options, seen_images)
    fit_model(job, bundle, context)


def _create_inference_options(job: Job) -> InferenceOptions:
    recipe = job.config.recipe
    masks = (job.data.cache.map_case(case.name)[1] for case in job.data.get_split_cases("train"))
    connected_classes = find_connected_classes(masks) if recipe.largest_component else []
    return InferenceOptions(recipe.tta, connected_classes, list(job.data.channel_names))


def _load_initial_weights(path: Path, model: Backbone, spec: ModelSpec) -> None:
    """Load every weight except those whose shape differs because of the channels or the classes."""
    checkpoint, state = load_checkpoint(path), model.state_dict()
    weights, source = checkpoint["weights"], ModelSpec(**checkpoint["spec"])
    expected_shapes = compute_state_shapes(
        ModelSpec(spec.backbone, spec.fix, source.channels, source.classes, spec.image_size)
    )
    if expected_shapes != {key: weight.shape for key, weight in weights.items()}:
        raise InputError(
            f"init_from: {path} holds another model ({source.backbone['name']} with "
            f"{source.fix['name']}, at {source.image_size} px). Use its backbone, fix and scale."
        )
    matching = {k: w for k, w in weights.items() if k in state and w.shape == state[k].shape}
    model.load_state_dict(matching, strict=False)
    new_keys = ", ".join(sorted(state.keys() - matching)) or "nothing"
    log.info("Starting from %s; new: %s", path, new_keys)


def _score_splits(job: Job, device: torch.device) -> None:
    """Score the validation split unless that is done, and the test split if `score_test`."""
    run, cache = job.run, job.data.cache
    predictor = Predictor([ModelBundle.load(run.best_path, device)])

    def score_split(split_name: str, path: Path, predictions_directory: Path | None) -> None:
        scores = evaluate_cases(
            predictor.segment_scan,
            job.data.get_split_cases(split_name),
            cache.classes,
            cache.preprocessing,
            predictions_directory,
        )
        write_scores(path, scores)
        log.info("Scored the %s split into %s", split_name, path.name)

    if job.data.split.validation and not run.validation_scores_path.exists():
        score_split("validation", run.validation_scores_path, None)
    if job.config.score_test:
        score_split("test", run.scores_path, run.predictions_directory)
    status = "finished" if job.config.score_test else "validated"
    run.update_record(status=status, finished_at=format_current_time())
    run.last_path.unlink(missing_ok=True)
