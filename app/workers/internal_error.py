import logging

from litesplit.errors import LitesplitError

log = logging.getLogger(__name__)


def log_internal_error(error: Exception) -> LitesplitError:
    """Log an unexpected exception with its trace, and return the error that the caller gets in its place."""
    log.error("A request met a bug in litesplit", exc_info=error)
    return LitesplitError(
        f"litesplit failed with {type(error).__name__}, which is its own bug: the server's log has the trace."
    )
