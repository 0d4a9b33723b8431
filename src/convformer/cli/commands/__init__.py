"""One module for each subcommand, each with a `run_command` function."""
