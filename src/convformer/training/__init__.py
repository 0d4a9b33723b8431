"""From prepared data to a finished run."""
