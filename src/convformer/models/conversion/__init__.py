"""Replacement of the transformer blocks in the networks of other libraries."""
