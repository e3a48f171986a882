"""From a user's file to a result: detect the model's task, preprocess, run and postprocess."""
