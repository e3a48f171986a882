"""Decoding files in threads while the caller computes, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from litesplit.config import MIB
from litesplit.engine.media.formats import File
from litesplit.errors import LitesplitError

T = TypeVar("T")
_BYTES_AHEAD, _BATCH_BYTES, _PIECE_BYTES = 64 * MIB, 64 * MIB, 4 * MIB


@dataclass(slots=True)
class Piece(Generic[T]):
    """Some of what a file decodes to. A picture is one piece with one item, and a long recording many pieces."""

    file: File
    items: list[T] = field(default_factory=list)
    rows: int = 0
    # Of the items, and of the file if it is in memory.
    nbytes: int = 0
    # What is still to be decoded, or None in the file's last piece.
    rest: Iterator[T] | None = None
    # Why decoding stopped after these items.
    error: LitesplitError | None = None


@dataclass(frozen=True)
class ReadAhead(Generic[T]):
    # A generator function, so that none of its work is done in the caller's thread.
    decode: Callable[[File], Iterator[T]]
    # An item's rows and bytes.
    measure: Callable[[T], tuple[int, int]]
    pool: Executor
    batch_size: int

    def batches(self, files: Iterable[File]) -> Iterator[list[Piece[T]]]:
        """The files' pieces, in lists of `batch_size` rows or more, or fewer where those are large."""
        batch: list[Piece[T]] = []
        rows = nbytes = 0
        for piece in self._pieces(files):
            batch.append(piece)
            rows, nbytes = rows + max(piece.rows, 1), nbytes + piece.nbytes
            if rows >= self.batch_size or nbytes >= _BATCH_BYTES:
                yield batch
                batch, rows, nbytes = [], 0, 0
        if batch:
            yield batch

    def _pieces(self, files: Iterable[File]) -> Iterator[Piece[T]]:
        # Each piece that is being decoded, with the bytes of its file.
        ahead: deque[tuple[Future[Piece[T]], int]] = deque()
        # What a file will unfold to is not known, so it is taken to be as much as the largest of late.
        waiting, unfolded = iter(files), _BYTES_AHEAD // 2
        while True:
            while (
                len(ahead) < 2 * self.batch_size
                and sum(max(size, unfolded) for _, size in ahead) < _BYTES_AHEAD
                and (file := next(waiting, None))
            ):
                ahead.append((self.pool.submit(self._next_piece, file, self.decode(file)), _held_bytes(file)))
            if not ahead:
                return
            piece = ahead.popleft()[0].result()
            unfolded = max(piece.nbytes, unfolded // 2)
            if piece.rest:
                ahead.appendleft((self.pool.submit(self._next_piece, piece.file, piece.rest), 0))
            yield piece

    def _next_piece(self, file: File, items: Iterator[T]) -> Piece[T]:
        piece = Piece[T](file)
        try:
            for item in items:
                rows, nbytes = self.measure(item)
                piece.items.append(item)
                piece.rows, piece.nbytes = piece.rows + rows, piece.nbytes + nbytes
                if len(piece.items) > 1 and (piece.rows >= self.batch_size or piece.nbytes >= _PIECE_BYTES):
                    piece.rest = items
                    break
        except LitesplitError as error:
            piece.error = error
        piece.nbytes += _held_bytes(file)
        return piece


def _held_bytes(file: File) -> int:
    return len(file.content) if isinstance(file.content, bytes) else 0
