"""What runs inside a worker process: inference, or the inspection of models."""
