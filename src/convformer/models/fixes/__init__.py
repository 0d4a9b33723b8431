"""Methods that counter attention collapse. Each overrides part of `seam.Fix`."""
