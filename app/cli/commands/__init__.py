"""A module for each subcommand, which imports what it needs only when it runs, so that all start quickly."""
