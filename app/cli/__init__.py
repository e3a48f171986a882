"""The `litesplit` command: flags and printing."""
