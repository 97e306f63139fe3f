"""Puts the files of `state/lua/` together into scripts."""

import hashlib
from functools import cache, cached_property
from importlib.resources import files

# A full Redis must let its tasks end. Workers stop their intake well before that.
_FLAGS = "#!lua flags=allow-oom\n"
# What stands above this line in a script's last file is the same for all of its calls.
_EACH_CALL = "-- For each call:\n"


def _source_of(name: str) -> str:
    return (files("stepline.state") / "lua" / f"{name}.lua").read_text()


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()
        self.takes_many = _EACH_CALL in source

    @staticmethod
    @cache
    def of(*names: str) -> "Script":
        """The named files, one after the other."""
        return Script(_FLAGS + "\n".join(map(_source_of, names)))

    @cached_property
    def if_evicting(self) -> "Script":
        return Script(self.source.replace("local EVICTS = false", "local EVICTS = true"))

    @cached_property
    def together(self) -> "Script":
        """The form that serves many calls at once."""
        shared, own = self.source.split(_EACH_CALL)
        return Script(f"{shared}local function one(KEYS, ARGV)\n{own}end\n{_source_of('together')}")
