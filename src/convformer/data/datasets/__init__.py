"""The built-in data sets, one module for each directory layout."""
