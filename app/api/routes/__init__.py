"""The HTTP routes. Each parses its request, calls the service, and serialises the answer."""
