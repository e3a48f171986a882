"""The command's entry point, which can be stopped from its first moment, also as a container's process 1."""

import os
import signal
import sys

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
# Linux's `si_code` for a signal from the terminal, which the child gets by itself.
_SI_KERNEL = 0x80


def _accept_stop_signals(is_server: bool) -> None:
    """Let SIGTERM and SIGINT end the command, including one that was held back while Python started.

    Linux drops every signal for which process 1 has no handler. So that process forks, and only the child returns.
    """
    if sys.platform != "linux":
        return
    if is_server:
        # KeyboardInterrupt would wait for native code, and is lost if a finalizer is running.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:
        signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOP_SIGNALS, signal.SIGCHLD})
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if child := os.fork():
            os._exit(_run_as_init(child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_STOP_SIGNALS, signal.SIGCHLD})


def _run_as_init(child: int) -> int:
    """Pass stop signals on and reap orphans until the child ends. Returns its exit status, as a shell would."""
    if sys.platform != "linux":
        raise NotImplementedError
    for early in signal.sigpending() & _STOP_SIGNALS:
        os.kill(child, early)
    while True:
        received = signal.sigwaitinfo({*_STOP_SIGNALS, signal.SIGCHLD})
        if received.si_signo in _STOP_SIGNALS and received.si_code != _SI_KERNEL:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status


def main() -> None:
    # This comes before the command's imports, since a signal may arrive during them.
    _accept_stop_signals(is_server=sys.argv[1:2] == ["serve"])
    from litesplit.cli.main import cli

    cli(prog_name="litesplit")


if __name__ == "__main__":
    main()
