"""The nodes that ML Drift claims and computes wrongly. A new fault is a function here, under `@fault`."""
