"""Cutting a plan into segments, and running those on LiteRT and on torch."""
