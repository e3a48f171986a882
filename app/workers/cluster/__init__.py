"""Workers on a Ray cluster. Nothing imports this package unless --ray-address is given."""
