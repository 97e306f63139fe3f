"""Temporary tables on disk, for work that must not grow in memory."""

import contextlib
import sqlite3
from collections.abc import Iterator

Database = sqlite3.Connection
_CACHE_KIB = 32 * 1024


@contextlib.contextmanager
def database(*tables: str) -> Iterator[Database]:
    # An empty name makes a file that SQLite deletes by itself.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as connection:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        for table in tables:
            connection.execute(f"CREATE TABLE {table}")
        yield connection
