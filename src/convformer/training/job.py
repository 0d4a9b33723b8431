"""Planning a job: its config, its checked data and its run directory. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from convformer.config.derived import apply_plan, restore_auto
from convformer.config.schema import RunConfig
from convformer.data.assignment import has_fixed_test_set
from convformer.data.case import DiscoveryResult
from convformer.data.intensity import convert_to_setting
from convformer.data.prepare import PreparedDataset, cache_cases, complete_config, prepare_dataset
from convformer.data.preprocess import Preprocessing
from convformer.data.split_file import read_folds
from convformer.errors import InputError
from convformer.registry import Kind, compute_source_digest, is_plugin
from convformer.runs.directory import Run
from convformer.runs.identity import (
    compute_run_name,
    convert_to_format_1,
    normalize_settings,
    select_identity,
)
from convformer.runs.lookup import find_started_run, select_run
from convformer.runs.record import DataRecord, RunRecord
from convformer.runtime.files import compute_digest, compute_file_digest

# The kinds of plugin whose source code is part of a run's identity.
_HASHED_KINDS: tuple[Kind, ...] = ("backbone", "fix", "loss")


@dataclass(frozen=True)
class JobRequest:
    """A validated config.

    Attributes:
        config: The config, with the settings that its model ignores at their defaults.
        requested_config: The config before that reset, from which format 1 named its runs.
        changes: The backbone's and the fix's non-default settings, by dotted key.
    """

    config: RunConfig
    requested_config: RunConfig
    changes: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A planned run. `record` holds the fields of `run.json` that are known in advance."""

    config: RunConfig
    data: PreparedDataset
    run: Run
    record: RunRecord

    def update_record(self, **fields: Any) -> None:
        """Write the planned fields, and these, to `run.json`."""
        self.run.update_record(**self.record.model_dump(exclude_unset=True) | fields)

    def is_complete(self) -> bool:
        """Whether the run has been trained, and has the scores that `score_test` requests."""
        if self.run.is_finished():
            return True
        record = None if self.config.score_test else self.run.read_record()
        return record is not None and record.status == "validated" and self.run.best_path.exists()

    def update_tag(self) -> None:
        """Store the config's tag, if it has one, in a run that is complete."""
        run, tag = self.run, self.config.tag
        if tag is not None and tag != run.require_record().tag:
            with run.acquire_lock():
                run.update_record(tag=tag)
                if run.config_path.exists():
                    run.write_config(run.read_config() | {"tag": tag})


def plan_jobs(requests: Sequence[JobRequest]) -> list[Job]:
    """Check each distinct data set once, before any training, and find each run's directory.

    Raises:
        InputError: With the problems of all data sets.
    """
    datasets: dict[tuple[object, ...], PreparedDataset] = {}
    prepared, usable_names, problems = [], [], {}
    for request in requests:
        if repr(request.config.dataset) in problems:
            continue
        try:
            config = complete_config(request.config)
            key = (repr(config.dataset), config.scale.image_size, config.output_root)
            datasets[key] = datasets.get(key) or prepare_dataset(config)
        except InputError as error:
            problems[repr(request.config.dataset)] = str(error)
        else:
            prepared.append((request, config, datasets[key]))
            usable_names.append(config.dataset.name)
    if problems:
        messages = list(dict.fromkeys(problems.values()))
        if names := ",".join(dict.fromkeys(usable_names)):
            messages.append(f"To sweep only the usable data, add dataset={names}")
        raise InputError("\n\n".join(messages))
    return [_restore_stored_plan(_plan_job(*arguments)) for arguments in prepared]


def _restore_stored_plan(job: Job) -> Job:
    """Let an interrupted run continue with its stored derived settings and preprocessing."""
    stored = job.run.read_record() if job.run.last_path.exists() else None
    if stored is None:
        return job
    preprocessing = Preprocessing(**stored.data.preprocessing or {})
    config, data = apply_plan(job.config, stored.plan), job.data
    if preprocessing != data.cache.preprocessing:
        discovered, output_root = DiscoveryResult(data.cases, []), Path(config.output_root)
        cache = cache_cases(
            config.dataset, preprocessing, output_root, discovered, data.cache.classes
        )
        data = replace(data, cache=cache)
    data_record = job.record.data.model_copy(update={"preprocessing": stored.data.preprocessing})
    record = job.record.model_copy(update={"data": data_record, "plan": stored.plan})
    return Job(config, data, job.run, record)


def _plan_job(request: JobRequest, config: RunConfig, data: PreparedDataset) -> Job:
    config.loss.check_class_count(len(data.cache.classes) + 1)
    changes = dict(request.changes)
    settings = _compute_identity(config, data)
    digests = {
        kind: compute_source_digest(kind, getattr(config, kind).name) for kind in _HASHED_KINDS
    }
    source_digests: dict[str, str] = {kind: digest for kind, digest in digests.items() if digest}
    for kind, digest in source_digests.items():
        settings.setdefault(kind, {})["source_digest"] = digest
    if "backbone.pretrained" in changes:  # a hash instead of a local path
        changes["backbone.pretrained"] = settings["backbone"].get("pretrained")
    is_fold = config.dataset.fold is not None
    record = RunRecord(
        status="running",
        settings=settings,
        changes=changes,
        plan=config.get_plan(),
        source_digests=source_digests,
        data=DataRecord.from_dataset(data, Path(config.dataset.root)),
        split=data.split._asdict(),
        fold_role="validation" if is_fold and has_fixed_test_set(data.cases) else "test",
    )
    run = _adopt_format_1_run(request, data, record) or select_run(
        Path(config.output_root), compute_run_name(settings), record.data, record.split
    )
    return Job(config, data, run, record)


def _find_plugin_keys(config: RunConfig) -> list[tuple[Kind, str]]:
    sections = {kind: getattr(config, kind) for kind in get_args(Kind)}
    return [
        (kind, key)
        for kind, section in sections.items()
        if is_plugin(kind, section.name)
        for key in section.model_extra
    ]


def _compute_identity(config: RunConfig, data: PreparedDataset) -> dict[str, Any]:
    """A file counts by its contents, never by its path."""
    values = config.to_dict()
    # The methods count, whether `dataset.json` or the config selects them.
    normalization = data.cache.preprocessing.normalization or []
    values["dataset"]["normalization"] = list(map(convert_to_setting, normalization)) or None
    values = restore_auto(values)  # so that all folds of a cross-validation are one model
    if split_file := config.dataset.split_file:
        assignments: list[Any] = [(c.name, c.patient, c.split_name) for c in data.cases]
        if config.dataset.has_fold_file:  # equal for all folds, so that reports pool them
            assignments = read_folds(Path(split_file))
        values["dataset"]["split_file"] = compute_digest(assignments)[:16]
    if config.pretrained and Path(str(config.pretrained)).is_file():
        values["backbone"]["pretrained"] = compute_file_digest(Path(config.pretrained))[:16]
    if config.init_from:
        source = Path(config.init_from)
        source = Run(source).best_path if source.is_dir() else source
        if not source.is_file():
            raise InputError(f"init_from: {source} does not exist. Name a run or its best.pt.")
        values["init_from"] = compute_file_digest(source)[:16]
    return select_identity(values, [f"{kind}.{key}" for kind, key in _find_plugin_keys(config)])


def _adopt_format_1_run(
    request: JobRequest, data: PreparedDataset, record: RunRecord
) -> Run | None:
    """Find this run under its format-1 name, if that differs from its current one.

    Those names include ignored settings, and omit a plugin's code and its null and false values.
    """
    config = request.config
    plugin_keys = _find_plugin_keys(config)
    if config == request.requested_config and not (plugin_keys or record.source_digests):
        return None
    name = compute_run_name(convert_to_format_1(_compute_identity(request.requested_config, data)))
    run = find_started_run(Path(config.output_root), name, record.data, record.split)
    if run is None or not run.config_path.exists():
        return None
    stored_digests, stored_config = run.require_record().source_digests, run.read_config()
    for kind in get_args(Kind):
        section = getattr(config, kind)
        if is_plugin(kind, section.name):
            paths = ("root", "split_file", "pretrained")  # the name covers their contents
            stored = {
                key: value for key, value in stored_config.get(kind, {}).items() if key not in paths
            }
            if normalize_settings(stored) != normalize_settings(section.to_dict(*paths)):
                return None
    if stored_digests is None and record.source_digests:  # from now on, an edit is detected
        run.update_record(source_digests=record.source_digests)
    return run if stored_digests in (None, record.source_digests) else None
