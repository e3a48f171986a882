"""A plain library, with two wings: `runtime` runs a model here, and `mobile` tells what a phone makes of it."""
