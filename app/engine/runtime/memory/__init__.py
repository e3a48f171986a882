"""How much memory a run needs, and whether it can have that."""
