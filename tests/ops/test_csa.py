"""The CSA operator against the dense formula, on each kernel."""

import math

import pytest
import torch
from helpers import DEVICES, compute_output_and_gradients, compute_relative_error, run_python

from convformer import ConvFormerBlock
from convformer.ops import csa, csa_separable, csa_tiled
from convformer.ops.csa import apply_csa
from convformer.ops.csa_formula import compute_csa_rows, compute_csa_weights
from convformer.ops.grid import Grid

# Each with a head dimension. They cover partial tiles, reduced keys and a single row.
GRIDS = [
    (Grid(8, 8), 16),
    (Grid(11, 7), 5),
    (Grid(12, 6, key_stride=2, key_offset=1.0), 32),
    (Grid(1, 70, key_offset=0.5), 8),
]
VOLUME_GRIDS = [(Grid(5, 7, depth=3), 5), (Grid(6, 4, key_stride=2, key_offset=0.5, depth=4), 8)]
WIDTHS = [0.012, 0.08, 0.4, float("inf")]  # at 0.012, an offset key's exponential underflows


def create_inputs(grid, head_dim, device, dtype):
    """Queries and keys are views of one projection, and the values have another layout."""
    key_count = math.prod(length // grid.key_stride for length in grid.axis_lengths)
    query_count = math.prod(grid.axis_lengths)
    query = torch.randn(2, query_count, 2, len(WIDTHS), head_dim).to(device, dtype)
    key = torch.randn(2, key_count, 2, len(WIDTHS), head_dim).to(device, dtype)
    value = torch.randn(2, len(WIDTHS), head_dim, key_count).to(device, dtype).mT
    widths = torch.tensor(WIDTHS, device=device, dtype=torch.promote_types(dtype, torch.float32))
    tensors = (query[:, :, 0].transpose(1, 2), key[:, :, 1].transpose(1, 2), value, widths)
    return [x.requires_grad_() for x in tensors]


def assert_matches_formula(device, dtype, tolerance, grids=GRIDS, **options):
    for (grid, head_dim), normalize in zip(grids, [True, False, True, True], strict=False):

        def apply_operator(*inputs, grid=grid, normalize=normalize):
            return apply_csa(*inputs, grid, normalize, **options)

        def apply_formula(query, key, value, widths, grid=grid, normalize=normalize):
            weights = compute_csa_weights(
                query.double(), key.double(), widths.double(), grid, normalize
            )
            return weights @ value.double()

        inputs = create_inputs(grid, head_dim, device, dtype)
        actual = compute_output_and_gradients(apply_operator, inputs)
        expected = compute_output_and_gradients(apply_formula, inputs)
        errors = list(map(compute_relative_error, actual, expected))
        assert all(error < tolerance for error in errors), (grid, errors)


@pytest.mark.parametrize("tile_element_count", [1, 2**14, 2**20])
def test_tiled_kernel_matches_formula(tile_element_count, monkeypatch):
    monkeypatch.setattr(csa_tiled, "get_tile_element_count", lambda _: tile_element_count)
    monkeypatch.setattr(csa_tiled, "MIN_TILE_QUERIES", 16)
    assert_matches_formula("cpu", torch.float64, 1e-6)
    assert_matches_formula("cpu", torch.float64, 1e-6, VOLUME_GRIDS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tile_element_count", [1, 2**10, 2**20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 1e-2)])
def test_separable_kernel_matches_formula(
    device, tile_element_count, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(csa, "SEPARABLE_TOKENS_PER_CHANNEL", 0)
    monkeypatch.setattr(csa_separable, "get_tile_element_count", lambda _: tile_element_count)
    assert_matches_formula(device, dtype, tolerance, VOLUME_GRIDS)


@pytest.mark.parametrize(("grid", "head_dim"), GRIDS + VOLUME_GRIDS)
def test_selected_rows_match_dense_formula(grid, head_dim):
    query, key, _, widths = create_inputs(grid, head_dim, "cpu", torch.float64)
    arguments, indices = (query, key, widths, grid, True), torch.tensor([0, 9, 41, 63])
    expected = compute_csa_weights(*arguments)[:, :, indices]
    torch.testing.assert_close(compute_csa_rows(*arguments, indices), expected)


def test_3d_block_allocates_memory_linear_in_token_count():
    block, x = ConvFormerBlock(8, heads=2, spatial_dims=3), torch.randn(1, 8, 32, 32, 32)
    with torch.profiler.profile(profile_memory=True) as profile:
        block(x).sum().backward()
    largest_allocation = max(event.self_cpu_memory_usage for event in profile.events())
    assert x.nbytes <= largest_allocation <= 32 * x.nbytes  # one dense map is 4096 times x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("allow_triton", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 5e-4), (torch.float16, 5e-3), (torch.bfloat16, 3e-2)]
)
def test_operator_matches_formula(device, allow_triton, dtype, tolerance):
    assert_matches_formula(device, dtype, tolerance, allow_triton=allow_triton)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 160])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-4), (torch.bfloat16, 3e-2)])
def test_operator_matches_formula_at_paper_scale(head_dim, dtype, tolerance):
    assert_matches_formula("cuda", dtype, tolerance, [(Grid(32, 32), head_dim)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("grid", "head_dim"), [GRIDS[2], (Grid(6, 7, depth=5), 2)])
def test_operator_passes_opcheck(device, grid, head_dim):
    inputs = create_inputs(grid, head_dim, device, torch.float32)
    results = torch.library.opcheck(torch.ops.convformer.csa.default, (*inputs, *grid, True, True))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_block_saves_memory_linear_in_pixel_count(device, is_compiled):
    block = ConvFormerBlock(8, heads=2).to(device)
    if is_compiled:
        block.compile(backend="aot_eager", fullgraph=True, dynamic=False)

    def count_saved_elements(side):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()), lambda x: x
        ):
            block(torch.randn(1, 8, side, side, device=device))
        return sum(sizes)

    assert count_saved_elements(64) / count_saved_elements(32) == pytest.approx(4, abs=0.2)


def test_inference_does_not_import_dynamo():
    code = (
        "import sys, torch, convformer;"
        "convformer.apply_acceleration(convformer.ConvFormerBlock(8))(torch.rand(2, 8, 4, 4));"
        "print('torch._dynamo' in sys.modules)"
    )
    assert run_python("-c", code) == "False\n"
