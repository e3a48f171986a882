"""Operators that stay on LiteRT by choice."""

from litesplit.engine.runtime.ops.registry import leave_to_litert

leave_to_litert(
    "HASHTABLE",
    "HASHTABLE_FIND",
    "HASHTABLE_IMPORT",
    "HASHTABLE_LOOKUP",
    "HASHTABLE_SIZE",
    because="hash tables live on the host",
)
leave_to_litert("LSH_PROJECTION", because="it hashes the bytes of its input, which is work for the host")
leave_to_litert("SKIP_GRAM", because="torch holds no strings")
leave_to_litert(
    "MULTINOMIAL",
    "RANDOM_STANDARD_NORMAL",
    "RANDOM_UNIFORM",
    because="only LiteRT's generator gives LiteRT's random numbers",
)
leave_to_litert(
    "VAR_HANDLE",
    "READ_VARIABLE",
    "ASSIGN_VARIABLE",
    "CALL_ONCE",
    because="this state cannot be lifted into plain tensors",
)
