"""What is slow to start is started once for all of pytest's processes, when a test first needs it.

The process that leads the run owns it, because that one outlives the others.
"""

import collections
import contextlib
import tempfile
import threading
from multiprocessing.connection import Client, Listener

_started = {}
_locks = collections.defaultdict(threading.Lock)
_stack = contextlib.ExitStack()
_leader = None


def shared(manager, *arguments):
    """The value of `manager(*arguments)`, a context that lasts until the run ends."""
    if _leader is None:
        with _locks[key := (manager, arguments)]:
            if key not in _started:
                _started[key] = _stack.enter_context(manager(*arguments))
            return _started[key]
    with Client(_leader) as connection:
        connection.send((manager, arguments))
        reply = connection.recv()
    if isinstance(reply, Exception):
        raise reply
    return reply


def follow(address):
    global _leader
    _leader = address


@contextlib.contextmanager
def leading():
    """Gives the address for `follow`."""
    with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/leader") as listener, _stack:
        threading.Thread(target=_accept, args=(listener,), daemon=True).start()
        yield listener.address


def _accept(listener):
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_answer, args=(listener.accept(),), daemon=True).start()


def _answer(connection):
    with connection:
        manager, arguments = connection.recv()
        try:
            reply = shared(manager, *arguments)
        except Exception as error:
            reply = RuntimeError(f"{manager.__name__} failed: {error}")
        connection.send(reply)
