"""Structured logs on standard error: JSON lines, or plain text on a terminal."""

import logging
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


class _LibraryRecords(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, "library", logger=record.name, message=redact(record.getMessage()))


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
    return redact("".join(traceback.format_exception(error))).encode(errors="replace").decode()
