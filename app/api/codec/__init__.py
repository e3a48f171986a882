"""Requests and replies to and from bytes: JSON, tensors and schemas, with no web framework."""
