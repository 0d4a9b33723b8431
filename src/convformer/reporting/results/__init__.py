"""Stored runs, grouped by study and model variant, and the published results of the paper."""
