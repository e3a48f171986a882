"""Segments that run on torch: traced for each input shape, and then sped up by tiers and by our own kernels."""
