"""Many files through one model, with no server: find the inputs, run those with no results, and write to sinks."""
