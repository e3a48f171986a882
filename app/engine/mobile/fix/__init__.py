"""Rewriting a model so that a phone's GPU takes all of it and gets it right, and checking the result."""
