"""LiteRT's own interpreter, and what it can tell of a model."""
