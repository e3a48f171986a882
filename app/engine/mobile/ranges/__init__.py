"""What half precision makes of a model, from runs on the CPU. It needs no Vulkan driver."""
