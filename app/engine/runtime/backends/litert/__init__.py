"""Segments that run on LiteRT's own CPU kernels."""
