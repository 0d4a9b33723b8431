"""Report figures: charts, overlays and attention maps."""
