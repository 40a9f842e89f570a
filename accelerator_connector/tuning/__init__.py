"""Times a user's unchanged script under several layouts, for the `tune` command. See docs/tune.md."""
