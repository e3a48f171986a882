"""LiteRT's real GPU accelerator in a child process, and its Vulkan driver."""
