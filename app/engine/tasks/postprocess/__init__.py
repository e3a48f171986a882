"""From a model's outputs to a result, with a module for each task. `task_detection` lists them."""
