"""How many rows of one kind of request to run at once, learnt from how long batches took. It reads no clock."""

from dataclasses import dataclass
from math import inf

from litesplit.engine.runtime.backends.torch.tiers.tiered_trace import MAX_ROWS

# How long a batch should take. Rows that run one by one gain only shared overhead from being in one.
_MAPPED_SECONDS, _LOOPED_SECONDS = 0.1, 0.01


@dataclass(slots=True)
class Pace:
    # The rows that make a batch, for samples of `sample_bytes`.
    max_rows: int = 1
    sample_bytes: int = 0
    # Whether torch runs a batch's rows as one call, which cannot be paused.
    is_mapped: bool = True
    quickest_seconds: float = inf

    @property
    def is_known(self) -> bool:
        return self.quickest_seconds < inf

    def batch_rows(self, sample_bytes: int) -> int:
        """The rows that make a batch, which are fewer for larger samples than those that were timed."""
        if sample_bytes <= self.sample_bytes or not self.is_known:
            return self.max_rows
        return max(self.max_rows * self.sample_bytes // sample_bytes, 1 + self.is_mapped)

    def slice_rows(self, rows_left: int, sample_bytes: int) -> int:
        """How many of a request's rows to run next. A mapped slice is a power of two, which needs no padding."""
        most = self.batch_rows(sample_bytes) if self.is_mapped else MAX_ROWS
        # Rounding down alone would hold a size for ever that falls just short of doubling.
        return rows_left if rows_left <= most else min(1 << ((most + most // 4).bit_length() - 1), rows_left)

    def record(self, rows: int, sample_bytes: int, seconds: float, is_mapped: bool) -> None:
        before = self.batch_rows(sample_bytes)
        self.quickest_seconds = min(self.quickest_seconds, seconds := max(seconds, 1e-6))
        # Where a call is slow whatever its rows, small batches would only multiply that cost.
        wanted = max(_MAPPED_SECONDS, 2 * self.quickest_seconds) if is_mapped else _LOOPED_SECONDS
        fitting = round(rows * wanted / seconds)
        # A small batch that was quick says nothing against a large one, which costs a GPU little more.
        most = max(fitting, before) if is_mapped and seconds <= wanted else fitting
        self.max_rows = min(max(most, 1 + is_mapped), MAX_ROWS)
        self.sample_bytes, self.is_mapped = sample_bytes, is_mapped
