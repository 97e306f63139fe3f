"""Structured logs on standard error: JSON lines, or plain text on a terminal."""

import logging
import re
import sys
import traceback
from typing import Any

import orjson
import structlog
from structlog.typing import FilteringBoundLogger

from .secrets import redact

Logger = FilteringBoundLogger
log: Logger = structlog.get_logger()
SILENT: Logger = structlog.wrap_logger(structlog.ReturnLogger())

_STATUS = re.compile(r"HTTP \d{3}")
_WITHHELD = "[withheld, as encryption is on]"
_withholds = False


def withhold_data(withholds: bool) -> None:
    global _withholds
    _withholds = withholds


def private(text: str) -> str:
    """For text that may quote a customer's data, on its way to a place that is not sealed."""
    if not _withholds:
        return text
    return f"{found[0]} {_WITHHELD}" if (found := _STATUS.search(text)) else _WITHHELD


class _LibraryRecords(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())
        # At the levels that we let through, aiokafka quotes no record.
        message = message if record.name.startswith("aiokafka") else private(message)
        log.log(record.levelno, "library", logger=record.name, message=message)


def _render_json(_logger: Any, _method: str, line: Any) -> str:
    return orjson.dumps(line, default=repr).decode()


def configure(level: str) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else _render_json,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(handlers=[_LibraryRecords()], level=logging.WARNING)
    # aiokafka logs each retry of an outage, which we report once. Its DEBUG lines hold payloads.
    logging.getLogger("aiokafka").setLevel(logging.INFO if level == "debug" else logging.CRITICAL)


def stack(error: BaseException) -> str:
    """The traceback as masked text, without local variables."""
    if _withholds:
        lines = [*traceback.format_tb(error.__traceback__), f"{type(error).__name__}: {_WITHHELD}"]
    else:
        lines = traceback.format_exception(error)
    return redact("".join(lines)).encode(errors="replace").decode()
