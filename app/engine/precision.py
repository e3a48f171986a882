from enum import StrEnum


class Precision(StrEnum):
    EXACT = "exact"
    FAST = "fast"
    FP16 = "fp16"
