"""Every failure that a caller can meet, under the stable `code` that replies carry."""

from typing import ClassVar


class LitesplitError(Exception):
    """The base of every error. By itself, it is a bug in litesplit."""

    code: ClassVar[str] = "internal_error"


class MalformedRequest(LitesplitError):
    """The body or a field cannot be read."""

    code = "malformed_request"


class Unauthorized(LitesplitError):
    """The request has no valid key."""

    code = "unauthorized"


class Forbidden(LitesplitError):
    """The key is for inference only, or the request comes from a foreign site or host name."""

    code = "forbidden"


class UnknownModel(LitesplitError):
    """No model has this id or name."""

    code = "unknown_model"


class UnknownRoute(LitesplitError):
    """The server has no such route or gRPC service."""

    code = "unknown_route"


class UnknownSignature(LitesplitError):
    """The model has no such signature, or has several and none is named."""

    code = "unknown_signature"


class InvalidModel(LitesplitError):
    """The file is no valid model or bundle."""

    code = "invalid_model"


class DamagedModel(LitesplitError):
    """The stored bytes or settings are missing, unreadable or changed."""

    code = "damaged_model"


class IncompatibleModel(LitesplitError):
    """The model cannot run, or its signatures differ from those that the name has now."""

    code = "incompatible_model"


class ModelInUse(LitesplitError):
    """The model has several names, which deleting it would all remove."""

    code = "model_in_use"


class NameMoved(LitesplitError):
    """The name does not hold the expected model any more."""

    code = "name_moved"


class NoEarlierModel(LitesplitError):
    """The name has no earlier model that is still stored."""

    code = "no_earlier_model"


class NotRunnable(LitesplitError):
    """The model can be explained but not run, for the reason in its `problem`."""

    code = "model_not_runnable"


class Quarantined(LitesplitError):
    """The model kept ending workers, and must be uploaded again."""

    code = "model_quarantined"


class UnreadableFile(LitesplitError):
    """A file is damaged, or of a kind that the input cannot take."""

    code = "unreadable_file"


class DecoderCrashed(UnreadableFile):
    """A file ended its decoder twice."""


class InputMismatch(LitesplitError):
    """An input has a wrong name, shape, type or value."""

    code = "input_mismatch"


class UnknownTask(LitesplitError):
    """The file does not tell its task, or does not fit the one given."""

    code = "unknown_task"


class InvalidSettings(LitesplitError):
    """A prediction's settings do not fit the model, or one that it needs is missing."""

    code = "invalid_settings"


class ExecutionFault(LitesplitError):
    """The inputs have the declared form, but some node cannot compute on their values or sizes."""

    code = "execution_fault"


class TorchFailed(LitesplitError):
    """In a strict run, torch could not compute what LiteRT can. Serving would have fallen back to LiteRT."""

    code = "torch_failed"


class UnknownSequence(LitesplitError):
    """The sequence never started, has ended, or expired."""

    code = "unknown_sequence"


class SequenceLost(LitesplitError):
    """The sequence's worker ended, and its state with it."""

    code = "sequence_lost"


class SequenceConflict(LitesplitError):
    """A step names another target or precision than the start did."""

    code = "sequence_conflict"


class TooManySequences(LitesplitError):
    """No more sequences can be open."""

    code = "too_many_sequences"


class QueueFull(LitesplitError):
    """Too many requests wait."""

    code = "queue_full"


class StoreUnavailable(LitesplitError):
    """The store cannot be reached."""

    code = "store_unavailable"


class DiskFull(LitesplitError):
    """The disk is full, and nothing was kept."""

    code = "disk_full"


class TooLarge(LitesplitError):
    """The request passes a limit, which the message names."""

    code = "too_large"


class OutOfMemory(TooLarge):
    """The request's shapes need more memory than a limit leaves."""


class NoWorker(LitesplitError):
    """No worker is ready."""

    code = "no_worker"


class NoVulkan(LitesplitError):
    """LiteRT's GPU accelerator has no driver to run on."""

    code = "no_vulkan"


class WorkerLost(LitesplitError):
    """Workers ended under the request, and under its retry."""

    code = "worker_lost"


class DeadlineExceeded(LitesplitError):
    """The request's time ran out."""

    code = "deadline_exceeded"


class BadConfiguration(LitesplitError):
    """Stops the server from starting, so no reply carries it."""

    code = "bad_configuration"


class FallbackWarning(UserWarning):
    """A partition did not run as planned, and LiteRT answered for it."""
