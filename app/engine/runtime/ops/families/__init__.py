"""The operators' lowerings, in a module for each family."""
