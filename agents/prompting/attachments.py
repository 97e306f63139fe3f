"""Takes files out of what a model is told, and hands them to it as files."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepline.agents.models import file_sizes
from stepline.schemas.errors import ExpressionError, Refused, StepFailed
from stepline.schemas.support import Expression, exact_json, expressions
from stepline.schemas.wire import Event, File, files
from stepline.state.journal.entries import Entry, StepResult
from stepline.state.runs import Run
from stepline.tools.reads.downloads import UNAVAILABLE, Downloads
from stepline.tools.recording import Recording

MAX_FILES = 20
# A URL, a data: URI, a File, or a File as JSON.
Source = str | File | dict[str, Any]

_PLAIN_PATH = re.compile(r"\s*\w+(\.\w+)+\s*")
_BINARY = re.compile(rb"[\x00-\x08]")


@dataclass(slots=True)
class Shown:
    """Data in which each file is only a number, the list of those files, and the files."""

    data: Any
    listed: list[dict[str, Any]] = field(default_factory=list)
    files: list[File] = field(default_factory=list)


def named_by(rule: Expression, event: Event) -> list[Source]:
    try:
        found = expressions.evaluate(rule, event.variables)
    except ExpressionError as error:
        if error.is_missing_field and isinstance(rule, str) and _PLAIN_PATH.fullmatch(rule):
            return []  # Most events have no files.
        raise StepFailed(f"The rule `attachments` failed: {error}.", cause=UNAVAILABLE) from None
    return as_sources(found)


def as_sources(given: Any) -> list[Source]:
    sources = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for source in sources:
        if not (isinstance(source, str | File) or files.is_file(source)):
            raise StepFailed(
                f"A file is a URL, a data: URI or a File, and no {type(source).__name__}. "
                "Give bytes as File(data=...), and objects by a rule such as files.map(f, f.url).",
                cause=UNAVAILABLE,
            )
    return sources


class Attachments:
    """One task's files. Those that it fetches are journaled here; it has the others already."""

    def __init__(self, run: Run, downloads: Downloads, shadow: Recording | None) -> None:
        self._run = run
        self._downloads = downloads
        self._shadow = shadow
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def show(self, data: Any, sources: Sequence[Source] = ()) -> Shown:
        """Raises StepFailed for a file that cannot be shown. None is ever left out."""
        if not sources and not files.may_be_in(data):
            return Shown(data)
        found = list(sources)

        def number(source: Source) -> dict[str, int]:
            if source not in found:
                found.append(source)
            return {"attachment": found.index(source) + 1}

        uris = {source for source in sources if isinstance(source, str) and _is_inline(source)}
        shown = Shown(files.replace_files(data, number, uris))
        if len(found) > MAX_FILES:
            reason = f"There are {len(found)} files, and one message takes {MAX_FILES}."
            raise StepFailed(reason, cause=files.TOO_LARGE)
        for position, source in enumerate(found, 1):
            file = files.opened(source if _is_inline(source) else await self._fetch(str(source)))
            about = {"attachment": position, "name": file.name, "media_type": file.media_type}
            if file.media_type in files.SIGNATURES:
                await asyncio.to_thread(file_sizes.most_tokens, file)
                shown.files.append(file)
            else:
                about["text"] = _text_of(file)
            shown.listed.append(about)
        return shown

    async def _fetch(self, url: str) -> Any:
        run, path = self._run, f"/file@{exact_json.digest(url)[:16]}"

        async def record() -> Entry:
            # A link may have expired by the time of a replay.
            earlier = (e for e in run.journal.before_replay if isinstance(e, StepResult))
            try:
                if entry := next((e for e in earlier if e.path == path), None):
                    file = entry.value
                elif self._shadow:
                    file = self._shadow.step(path)
                else:
                    file = await self._downloads.get(run, path, url)
            except Refused as error:
                return await run.fail(path, UNAVAILABLE, f"A file was not fetched: {error}.")
            except StepFailed as error:
                return await run.fail(path, error.cause, str(error))
            return await run.record(StepResult(path=path, value=file))

        run.operations.reach(path, None)  # Other results need not wait while this one waits here.
        async with self._fetching[path]:
            return (await run.step(path, StepResult, record)).value


def _is_inline(source: Source) -> bool:
    return not isinstance(source, str) or source[:5].lower() == "data:"


def _text_of(file: File) -> str:
    name = files.describe(file.name)
    if file.media_type.startswith(("image/", "audio/", "video/")) or _BINARY.search(file.data):
        raise StepFailed(
            f"{name} has the type {file.media_type}. A model can be shown PNG, JPEG, GIF, WebP, "
            "PDF and text; convert it in a tool, or leave it out in the rule.",
            cause=files.UNSUPPORTED,
        )
    try:
        return file.data.decode("utf-8-sig")
    except UnicodeDecodeError:
        reason = f"{name} is not text in UTF-8. Convert it in a tool."
        raise StepFailed(reason, cause=files.UNSUPPORTED) from None
