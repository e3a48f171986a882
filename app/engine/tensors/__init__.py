"""A model's inputs and outputs as NumPy arrays: their shapes, their quantisation, and comparing them."""
