"""The `.tflite` format: the frozen graph, reading and writing it, its metadata, and bundles."""
