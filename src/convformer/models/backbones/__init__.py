"""Segmentation networks. Each obtains its transformer from a `Fix` and works with any fix."""
