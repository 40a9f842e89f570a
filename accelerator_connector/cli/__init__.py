"""The `accelerator-connector` command: one module for each subcommand."""
