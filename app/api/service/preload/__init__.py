"""`serve --load`: storing and naming files before the first request is taken."""
