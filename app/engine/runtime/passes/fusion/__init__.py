"""Computing several nodes in one torch step."""
