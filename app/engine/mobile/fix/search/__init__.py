"""Finding what stands in a target's way, and deciding which rewrite to apply where."""
