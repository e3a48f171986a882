"""Lowerings for quantised tensors, whose integers equal LiteRT's."""
