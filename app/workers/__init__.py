"""The processes that compute for a server, and the way to them."""
