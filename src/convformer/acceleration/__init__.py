"""Optimizations that are applied to plain models from outside."""
