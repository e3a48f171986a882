"""The shapes of requests and replies, as /docs shows them."""
