"""Running a sweep's jobs: in processes on this machine, or through a Hydra launcher."""

import logging
import multiprocessing
import os
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from convformer.cli.logging_setup import start_logging
from convformer.cli.resolution import resolve_config
from convformer.cli.sweep_timer import SweepTimer
from convformer.config.schema import RunConfig
from convformer.errors import InputError
from convformer.runs.directory import Run
from convformer.runtime.parallel import count_cores
from convformer.training.job import Job, plan_jobs

log = logging.getLogger(__name__)

# Imported once, by the server from which each job is forked.
_PRELOADED_MODULES = [__name__, "convformer.training.runner", "torch._dynamo"]


def launch_locally(jobs: Sequence[Job]) -> dict[Run, str]:
    """Run each job in its own process, which frees its memory and isolates a crash.

    Each device runs one job at a time. Returns the error message of each job that failed.
    """
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    idle_devices = list_sweep_devices(jobs[0].config)
    thread_count = max(1, count_cores() // len(idle_devices)) if len(idle_devices) > 1 else None
    pending, errors = list(enumerate(jobs, 1)), {}
    timer = SweepTimer(len(jobs), len(idle_devices))
    running: dict[Any, tuple[Any, Job, str]] = {}
    try:
        while pending or running:
            while pending and idle_devices:
                (number, job), device = pending.pop(0), idle_devices.pop(0)
                log.info("\n[%d/%d] %s", number, len(jobs), job.run.directory.name)
                receiver, sender = context.Pipe(duplex=False)
                arguments = (job, device, thread_count, sender)
                process = context.Process(target=_run_in_child_process, args=arguments)
                process.start()
                timer.start_job(job.run)
                sender.close()
                running[receiver] = (process, job, device)
            ready: Any
            for ready in wait(list(running)):
                process, job, device = running.pop(ready)
                if error := _receive_error(ready, process, job):
                    log.error("%s failed: %s", job.run.directory.name, error)
                    errors[job.run] = error
                timer.finish_job(job.run, succeeded=not error)
                idle_devices.append(device)
    finally:
        for process, _, _ in running.values():
            process.kill()
    return errors


def launch_with_hydra(hydra_config: DictConfig, overrides: Sequence[Sequence[str]]) -> None:
    """Run a job for each list of overrides. Each stores its result or error in its run.json."""
    from hydra._internal.callbacks import Callbacks

    is_local = hydra_config.hydra.launcher._target_.endswith("LocalLauncher")
    environment = {}
    if is_local and not hydra_config.hydra.launcher.gpus_per_node:  # submitit would hide every GPU
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(hydra_config))
    launcher = Plugins.instance().instantiate_launcher(
        context, partial(_run_task, environment), hydra_config
    )
    # submitit's local executor starts all that it is given at once.
    step = 1 if is_local else len(overrides)
    start_indices = range(0, len(overrides), step)
    timer = SweepTimer(len(start_indices), device_count=1)
    log.info(
        "Launching %d jobs; their logs are under %s", len(overrides), hydra_config.hydra.sweep.dir
    )
    for index in start_indices:
        timer.start_job(index)
        succeeded = False
        try:
            for result in launcher.launch(overrides[index : index + step], index):
                with suppress(InputError):  # already in its run.json
                    _, succeeded = result.return_value, True
        except Exception as error:  # each launcher has its own
            log.error("A job ended without a result; others may still be running: %s", error)
        timer.finish_job(index, succeeded)


def list_sweep_devices(config: RunConfig) -> list[str]:
    """The device of each job that a local sweep runs at the same time."""
    if config.sweep.devices != "auto":
        return list(config.sweep.devices)
    if config.trainer.device not in ("auto", "cuda"):
        return [config.trainer.device]
    from convformer.runtime.devices import count_usable_gpus

    gpus = [f"cuda:{index}" for index in range(count_usable_gpus())]
    return gpus or [config.trainer.device]


def _receive_error(receiver: Connection, process: Any, job: Job) -> str | None:
    try:
        error: str | None = receiver.recv()
    except EOFError:
        process.join()
        error = f"its process died with status {process.exitcode}; -9 usually means out of memory"
        with suppress(InputError), job.run.acquire_lock():
            if not job.is_complete():
                job.update_record(status="failed", error=error)
    process.join()
    receiver.close()
    return error


def _run_in_child_process(
    job: Job, device: str, thread_count: int | None, sender: Connection
) -> None:
    import torch

    from convformer.training.runner import run_job

    start_logging()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if thread_count:
        torch.set_num_threads(thread_count)
    trainer = job.config.trainer.model_copy(update={"device": device})
    config = job.config.model_copy(update={"trainer": trainer})
    try:
        run_job(replace(job, config=config))
        sender.send(None)
    except KeyboardInterrupt:
        return
    except Exception as error:
        if not isinstance(error, InputError | OSError):
            traceback.print_exc()
        sender.send(str(error) or repr(error))


def _exit_with_parent() -> None:
    """Exit when the sweep is killed, so that the run does not stay locked."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(environment: dict[str, str | None], config: DictConfig) -> None:
    """Train one job in a launcher's process. A variable that is None is removed."""
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    from convformer.training.runner import run_job

    start_logging()
    run_job(plan_jobs([resolve_config(config)])[0])
