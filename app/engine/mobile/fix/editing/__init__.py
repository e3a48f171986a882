"""What rewrites are written with: the graph being copied, the node being replaced, and pruning."""
