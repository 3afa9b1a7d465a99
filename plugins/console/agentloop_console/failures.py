"""Turns errors, log records and warnings into sentences, and statuses into exit codes."""

import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from agentloop.errors import AgentLoopError, ConfigurationError, TranscriptError
from agentloop.summary import ConversationStatus as Status
from agentloop_console.terminal import note

BAD_INPUT = 2
CLOSED_PIPE = 141
TERMINATED = 143
EXIT_CODES = {
    Status.COMPLETED: 0,
    Status.ERROR: 1,
    Status.REFUSED: 3,
    Status.TRUNCATED: 4,
    Status.ITERATION_LIMIT: 5,
    Status.DEADLINE_EXCEEDED: 5,
    Status.TOKEN_LIMIT: 5,
    Status.SPEND_LIMIT: 5,
    Status.PROVIDER_ERROR: 6,
    Status.AWAITING_APPROVAL: 7,
    Status.BLOCKED: 8,
    Status.CANCELLED: 130,
}


def _debugging() -> bool:
    return os.environ.get("AGENTLOOP_DEBUG", "").strip() not in ("", "0")


def error_message(error: BaseException) -> str:
    """What went wrong, without a traceback unless `AGENTLOOP_DEBUG` asks for one."""
    if _debugging():
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, AgentLoopError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error} (set AGENTLOOP_DEBUG=1 for the traceback)"


def exit_code(error: BaseException) -> int:
    """The code for an error that has no status of its own."""
    bad_input = isinstance(error, ConfigurationError | TranscriptError | FileNotFoundError)
    return BAD_INPUT if bad_input else EXIT_CODES[Status.ERROR]


def plugin_missing(feature: str, extra: str) -> ConfigurationError:
    """The error for a feature whose plugin is not installed."""
    return ConfigurationError(
        f'{feature} needs a plugin: in a checkout of agentloop, run pip install ".[{extra}]".'
    )


class _Terminated(BaseException):
    """SIGTERM. Unwinding saves the conversation, and stops the servers that we started."""


def _terminate(*signal_and_frame: object) -> None:
    raise _Terminated


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        text = f"{record.getMessage()} {error_message(error)}" if error else record.getMessage()
        note(text, fg="yellow" if record.levelno >= logging.WARNING else None)


@contextmanager
def reported() -> Iterator[None]:
    """Run a command. However it fails, the user gets a sentence and an exit code."""
    with ExitStack() as stack:
        logging.root.addHandler(handler := _StderrHandler())
        stack.callback(logging.root.removeHandler, handler)
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}", fg="yellow")
        previous = signal.signal(signal.SIGTERM, _terminate)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        try:
            yield
        except (KeyboardInterrupt, click.Abort):
            sys.exit(EXIT_CODES[Status.CANCELLED])
        except _Terminated:
            sys.exit(TERMINATED)
        except BrokenPipeError:
            # Python flushes stdout as it exits, and would complain of the pipe again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.exit(CLOSED_PIPE)
        except Exception as error:
            note(f"Error: {error_message(error)}", fg="red")
            sys.exit(exit_code(error))
