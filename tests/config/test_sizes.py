"""The sizes that are refused before a model is built."""

from dataclasses import replace

import pytest
from helpers import create_spec

from convformer.config.sizes import check_model_sizes
from convformer.errors import InputError, catch_input_error
from convformer.models.build import compute_state_shapes
from convformer.registry import list_built_in_names


@pytest.mark.parametrize("backbone", list_built_in_names("backbone"))
def test_check_agrees_with_constructor(backbone):
    spec = create_spec(f"backbone={backbone}", "scale=tiny")
    for size in (66, 68, 72, 80, 96, 128):
        expected = catch_input_error(compute_state_shapes, replace(spec, image_size=size))
        actual = catch_input_error(check_model_sizes, spec.backbone, size, True)
        assert isinstance(actual, InputError) == isinstance(expected, InputError)
