"""The rules and known faults of ML Drift, the GPU accelerator of LiteRT's `CompiledModel`."""
