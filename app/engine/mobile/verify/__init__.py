"""Running a model on LiteRT's real GPU accelerator, and holding its answers against the CPU's."""
