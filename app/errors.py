"""Every failure that a caller can meet, under the stable `code` that replies carry."""

from typing import ClassVar


class LitesplitError(Exception):
    code: ClassVar[str] = "internal_error"


class MalformedRequest(LitesplitError):
    code = "malformed_request"


class Unauthorized(LitesplitError):
    code = "unauthorized"


class Forbidden(LitesplitError):
    code = "forbidden"


class UnknownModel(LitesplitError):
    code = "unknown_model"


class UnknownSignature(LitesplitError):
    code = "unknown_signature"


class InvalidModel(LitesplitError):
    code = "invalid_model"


class DamagedModel(LitesplitError):
    code = "damaged_model"


class NotRunnable(LitesplitError):
    code = "model_not_runnable"


class Quarantined(LitesplitError):
    code = "model_quarantined"


class UnreadableFile(LitesplitError):
    code = "unreadable_file"


class InputMismatch(LitesplitError):
    code = "input_mismatch"


class ExecutionFault(LitesplitError):
    """The inputs have the declared form, but some node cannot compute on their values or sizes."""

    code = "execution_fault"


class TorchFailed(LitesplitError):
    """In a strict run, torch could not compute what LiteRT can. Serving would have fallen back to LiteRT."""

    code = "torch_failed"


class UnknownSequence(LitesplitError):
    code = "unknown_sequence"


class SequenceLost(LitesplitError):
    code = "sequence_lost"


class SequenceConflict(LitesplitError):
    code = "sequence_conflict"


class TooManySequences(LitesplitError):
    code = "too_many_sequences"


class QueueFull(LitesplitError):
    code = "queue_full"


class StoreUnavailable(LitesplitError):
    code = "store_unavailable"


class DiskFull(LitesplitError):
    code = "disk_full"


class TooLarge(LitesplitError):
    code = "too_large"


class NoWorker(LitesplitError):
    code = "no_worker"


class WorkerLost(LitesplitError):
    code = "worker_lost"


class DeadlineExceeded(LitesplitError):
    code = "deadline_exceeded"


class BadConfiguration(LitesplitError):
    """Stops the server from starting, so no reply carries it."""

    code = "bad_configuration"


class FallbackWarning(UserWarning):
    """A partition did not run as planned, and LiteRT answered for it."""
