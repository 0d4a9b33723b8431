"""The selection of a run's execution path. Most tests simulate the CUDA device."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import compose_config, create_tiny_model, create_train_step
from torch import nn

from convformer import InputError
from convformer.acceleration import plan as plan_module
from convformer.acceleration.plan import select_plan, select_precision
from convformer.ops.dispatch import find_triton_problem

PARTS = ("graph", "triton", "compile")
PAPER_STEP_COUNT = 400 * 337


class PluginLayer(nn.Identity):
    pass


@pytest.fixture
def simulate_gpu(monkeypatch):
    def fail_to_compile(device):
        raise RuntimeError("Failed to find C compiler.")

    def set_hardware(capability=(9, 0), triton="working"):
        probes = {
            "working": SimpleNamespace(launch_probe_kernel=lambda device: None),
            "no compiler": SimpleNamespace(launch_probe_kernel=fail_to_compile),
            "missing": None,
        }
        monkeypatch.setitem(sys.modules, "convformer.ops.triton_probe", probes[triton])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: capability >= (8, 0))

    monkeypatch.setattr(plan_module, "find_triton_problem", find_triton_problem.__wrapped__)
    return set_hardware


def select_default_plan(model=None, device="cuda", **changes):
    trainer = compose_config().trainer
    arguments = {key: getattr(trainer, key) for key in ("precision", *PARTS)}
    arguments |= {"step_count": PAPER_STEP_COUNT, "process_count": 1} | changes
    return select_plan(
        model or create_tiny_model("setr", "convformer"), torch.device(device), **arguments
    )


def list_parts(plan):
    return [part for part in PARTS if getattr(plan, part)]


def test_defaults_select_every_part_on_cuda(simulate_gpu):
    simulate_gpu()
    assert select_default_plan().format_summary() == (
        "Execution path: bfloat16, CUDA graph, fused CSA kernel, per-block compilation"
    )


@pytest.mark.gpu
def test_defaults_run_every_part_on_a_real_gpu():
    _, train_step = create_train_step(device="cuda:0", step_count=PAPER_STEP_COUNT)
    assert list_parts(train_step.plan) == list(PARTS)
    assert not train_step.plan.recompute
    batch = torch.rand(2, 64, 64, 1), torch.ones(2, 64, 64, dtype=torch.uint8)
    losses = [train_step.train_batch(*batch, 1e-2) for _ in range(8)]
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.gpu
def test_gpu_recomputes_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**20, 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    assert create_train_step("fix=refiner", device="cuda:0")[1].plan.recompute


@pytest.mark.parametrize(
    ("gpu", "changes", "dropped", "cause"),
    [
        ({"triton": "missing"}, {}, ["triton", "compile"], "Triton cannot be imported"),
        ({"triton": "no compiler"}, {}, ["triton", "compile"], "C compiler"),
        ({"capability": (7, 5)}, {"precision": "float32"}, ["triton", "compile"], "GPU has 7.5"),
        ({}, {"precision": "float16"}, ["graph"], "loss scaling"),
        ({}, {"process_count": 2}, ["graph"], "torchrun"),
    ],
)
def test_auto_drops_only_what_cannot_work(simulate_gpu, gpu, changes, dropped, cause):
    simulate_gpu(**gpu)
    plan = select_default_plan(**changes)
    assert list_parts(plan) == [part for part in PARTS if part not in dropped]
    assert [cause in line for line in plan.format_summary().splitlines()[1:]] == [True] * len(
        dropped
    )
    for part in dropped:
        with pytest.raises(InputError, match=f"trainer.{part}=true cannot work: .*{cause}"):
            select_default_plan(**changes, **{part: True})


def test_short_run_compiles_only_on_request(simulate_gpu):
    simulate_gpu()
    assert list(select_default_plan(step_count=100).dropped) == ["compile"]
    assert select_default_plan(step_count=100, compile=True).compile


@pytest.mark.parametrize(
    ("parent", "dropped"), [("coarse", ["graph"]), ("encoder.blocks.0", ["graph", "compile"])]
)
def test_plugin_layer_drops_the_parts_that_cover_it(simulate_gpu, parent, dropped):
    simulate_gpu()
    model = create_tiny_model("setr", "convformer")
    model.get_submodule(parent).plugin = PluginLayer()
    causes = select_default_plan(model).dropped
    assert [part for part, cause in causes.items() if "PluginLayer" in cause] == dropped
    assert list_parts(select_default_plan(model, graph=True, compile=True)) == list(PARTS)


def test_model_without_csa_reports_no_fused_kernel(simulate_gpu):
    simulate_gpu()
    plan = select_default_plan(create_tiny_model("setr", "none"), triton=True)
    assert (list_parts(plan), plan.dropped) == (["graph", "compile"], {})


@pytest.mark.parametrize("part", ["graph", "triton"])
def test_cpu_refuses_gpu_parts_only_on_request(part):
    plan = select_default_plan(device="cpu")
    assert (list_parts(plan), plan.dropped) == ([], {})
    with pytest.raises(InputError, match=f"trainer.{part}=true cannot work: it needs .*GPU"):
        select_default_plan(device="cpu", **{part: True})


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_cpu_uses_bfloat16_only_if_native(monkeypatch, is_native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert select_precision("auto", torch.device("cpu")) == expected


def test_compiler_failure_is_an_input_error(monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("No working C++ compiler")

    compile_module = nn.Module.compile
    monkeypatch.setattr(
        nn.Module, "compile", lambda self, **_: compile_module(self, backend=fail_compilation)
    )
    with pytest.raises(InputError, match=r"compile=true cannot work: .*No working C\+\+ compiler"):
        create_train_step("fix=none", "trainer.compile=true")
