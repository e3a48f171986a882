"""What a phone makes of a model: running it on the real accelerator, and rewriting it to suit a GPU."""
