"""Timing a model's plans, and comparing its tensors with LiteRT's."""
