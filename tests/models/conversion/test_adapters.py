import pytest
import torch

from convformer import ConvFormerBlock, InputError, TokenAdapter


@pytest.mark.parametrize("size", [(3, 5), (2, 3, 4)])
def test_sequences_and_grids_match_channels_first_block(size):
    block, x = ConvFormerBlock(8, 2, spatial_dims=len(size)), torch.randn(2, 8, *size)
    grid, expected = x.movedim(1, -1), block(x).movedim(1, -1)
    sequence, expected_sequence = grid.flatten(1, -2), expected.flatten(1, -2)
    torch.testing.assert_close(TokenAdapter(block)(grid), expected)
    torch.testing.assert_close(TokenAdapter(block, size)(sequence), expected_sequence)
    torch.testing.assert_close(TokenAdapter(block, size[::-1])(sequence, size), expected_sequence)


def test_prefix_tokens_exchange_means_with_patches():
    block, tokens = ConvFormerBlock(8, 2).eval(), torch.randn(1, 2 + 12, 8)
    block_input = (tokens[0, 2:] + (tokens[0, 0] + tokens[0, 1]) / 2).T.reshape(1, 8, 3, 4)
    update = (block(block_input) - block_input).reshape(8, 12).T
    expected = tokens + torch.cat([update.mean(0).expand(2, 8), update])
    torch.testing.assert_close(TokenAdapter(block, (3, 4), prefix_token_count=2)(tokens), expected)


@pytest.mark.parametrize(
    ("arguments", "shape", "message"),
    [
        (((3, 4), 1), (2, 12, 8), r"expected shape \(B, 13, 8\).*got \(2, 12, 8\)"),
        (((3, 4),), (2, 12, 6), r"expected shape \(B, 12, 8\)"),
        ((), (2, 12, 8), r"expected grid_size=\(H, W\)"),
        ((4,), (2, 16, 8), r"expected grid_size=\(H, W\)"),
        (((1, 3, 4),), (2, 12, 8), r"expected grid_size=\(H, W\)"),
        ((), (2, 8, 3, 4), r"or \(B, H, W, 8\), but got \(2, 8, 3, 4\)"),
        (((3, 4), 1), (2, 3, 4, 8), r"expected shape \(B, tokens, 8\), but"),
        (((3, 4), -1), (2, 11, 8), "must not be negative"),
    ],
)
def test_error_states_expected_shape(arguments, shape, message):
    with pytest.raises(InputError, match=message):
        TokenAdapter(ConvFormerBlock(8, 2), *arguments)(torch.zeros(shape))
