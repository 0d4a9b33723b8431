"""The fused CSA kernel without a GPU: in Triton's interpreter, and through its compiler."""

import pytest
import torch
from helpers import REPOSITORY, run_python

from convformer.ops.grid import Grid

triton = pytest.importorskip("triton")

# The arguments that each launch passes as None.
UNUSED_ARGUMENTS = {
    "output": ["outer_values", "grad_outer", "grad_widths"],
    "query gradient": ["output"],
    "key gradient": ["grad_widths"],
}


def test_kernel_matches_formula_in_interpreter():
    code = (
        "import sys, torch, test_csa; from convformer.ops import csa;"
        "csa.find_triton_problem = lambda device: None; torch.manual_seed(0);"
        "test_csa.assert_matches_formula('cpu', torch.float32, 5e-4);"
        "print('convformer.ops.csa_triton' in sys.modules)"
    )
    paths = f"{REPOSITORY / 'tests'}:{REPOSITORY / 'tests' / 'ops'}"
    assert run_python("-c", code, env={"TRITON_INTERPRET": "1", "PYTHONPATH": paths}) == "True\n"


@pytest.mark.parametrize("launch", UNUSED_ARGUMENTS)
@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim"),
    [(90, torch.bfloat16, 64), (86, torch.bfloat16, 64), (86, torch.float32, 128)],
)
def test_kernel_compiles_within_shared_memory(architecture, dtype, head_dim, launch):
    from triton.backends.compiler import GPUTarget

    from convformer.ops.csa_triton import compute_windowed_products, select_launch_options

    constants = select_launch_options(torch.empty(1, 8, 1, head_dim, dtype=dtype), Grid(32, 32))
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    constants |= dict.fromkeys(UNUSED_ARGUMENTS[launch]) | {"OUTER_IS_KEY": "key" in launch}

    def get_type(name):
        if name in constants:
            return "constexpr"
        if name.endswith("stride"):
            return "i32"
        is_float32 = dtype == torch.float32 or name.endswith(("scales", "squares", "widths"))
        return "*fp32" if is_float32 else "*bf16"

    signature = {name: get_type(name) for name in compute_windowed_products.arg_names}
    alignment = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(signature)
        if name not in constants
    }
    source = triton.compiler.ASTSource(compute_windowed_products, signature, constants, alignment)
    kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert f"sm_{architecture}" in kernel.asm["ptx"]
    assert "mma" in kernel.asm["ptx"]  # it uses the tensor cores
    assert kernel.metadata.shared < 99 * 1024
