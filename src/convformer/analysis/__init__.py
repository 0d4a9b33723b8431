"""Capture of attention maps, and metrics of attention collapse."""
