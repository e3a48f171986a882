"""Rewrites of one node, in a module for each family. A new one is a function here, under `@rewrites`."""
