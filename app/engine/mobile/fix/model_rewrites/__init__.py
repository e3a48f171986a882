"""Rewrites of a model as a whole, which `search.pipeline` applies before and after those of nodes."""
