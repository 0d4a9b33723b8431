"""Segmentation metrics, and the scoring of trained runs and of other tools' masks."""
