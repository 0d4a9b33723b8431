"""Fast kernels behind plain functions. Each computes the same as the formula it falls back on."""
