"""The server's operations, apart from any protocol or web framework."""
