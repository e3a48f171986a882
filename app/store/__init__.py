"""Models, names and settings, in a folder or a bucket."""
