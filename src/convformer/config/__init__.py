"""The types and ranges of all settings. Their values are in the YAML files."""
