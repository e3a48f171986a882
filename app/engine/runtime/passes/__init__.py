"""Changes to a graph or a trace that keep its results: lifting state, and fusion."""
