"""Report tables and their output formats. No module here imports torch."""
