"""Lowering each operator to torch steps. A new operator is one function in `families`."""
