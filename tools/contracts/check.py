"""Checks a reply and reduces it to the fields that its contract lists. Nothing ever fills a gap."""

from collections.abc import Mapping
from typing import Any

from stepline.schemas.definitions import Contract, ContractField
from stepline.schemas.definitions.contract import Meaning, Terms, Version
from stepline.schemas.errors import BrokenContract, Declined, ExpressionError, ShapeError, Violation
from stepline.schemas.support import Expression, Shape, exact_json, expressions, templates
from stepline.schemas.support.shapes import json_type
from stepline.tools.downstream.statuses import check_status
from stepline.tools.kinds.invoker import RawReply

from .pointers import MISSING, find, parts_of, reportable

Variables = Mapping[str, Any]
Fields = Mapping[str, ContractField]


def _check_shape(shape: Shape, value: Any, at: str, *, listed: bool = False) -> Any:
    try:
        return shape.listed(value) if listed else shape.parse(value)
    except ShapeError as error:
        found = (Violation(at + reportable(p.place), p.expected, p.actual) for p in error.problems)
        raise BrokenContract(*found) from None


def _select(fields: Fields, value: Any, at: str) -> dict[str, Any]:
    shown, violations = {}, []
    for name, field in fields.items():
        found, place = find(value, field.path), at + field.path
        if found is MISSING and not field.optional:
            violations.append(Violation(place, "a value", "missing"))
        elif found is None and not field.null_means:
            violations.append(Violation(place, "a value, or null_means in the contract", "null"))
        elif found is None or (found is not MISSING and field.fields is None):
            shown[name] = found
        elif found is not MISSING and field.fields is not None:
            shown[name] = _select_within(field.fields, found, place)
    if violations:
        raise BrokenContract(*violations)
    return shown


def _select_within(fields: Fields, value: Any, at: str) -> Any:
    if isinstance(value, list):
        return [_select_within(fields, item, f"{at}/*") for item in value]
    if not isinstance(value, dict):
        raise BrokenContract(Violation(at, "object", json_type(value)))
    return _select(fields, value, at)


def _verdict(rule: Meaning, variables: Variables) -> str:
    try:
        return "true" if expressions.holds(rule.holds, variables) else "false"
    except ExpressionError as error:
        return f"an error: {error.missing}"


class Edition:
    """The terms that hold for one version of a reply."""

    def __init__(self, *terms: Terms) -> None:
        listed = [part.fields for part in terms if part.fields is not None]
        self.fields = {k: v for part in listed for k, v in part.items()} if listed else None
        self.rules = [rule for part in terms for rule in part.rules]
        self._shapes = [Shape(part.shape) for part in terms if part.shape]
        errors = (error for part in terms for error in part.errors)
        self._errors = [(error, Shape(error.shape) if error.shape else None) for error in errors]

    @property
    def has_shape(self) -> bool:
        return bool(self._shapes)

    @property
    def rules_of_errors(self) -> list[Expression]:
        """Those that tell an error inside a 2xx from a success."""
        return [error.when for error, _ in self._errors if error.when and not error.status]

    def apply(self, value: Any, variables: Variables, at: str = "", pointer: str = "") -> Any:
        """For a record, `pointer` is its place in the reply, and `at` that place in reports."""
        self._check_shapes(value, at)
        data = self._listed(value, at)
        self._check_rules(value, variables)
        return data

    def _check_shapes(self, value: Any, at: str) -> None:
        for shape in self._shapes:
            _check_shape(shape, value, at)

    def _listed(self, value: Any, at: str) -> Any:
        return value if self.fields is None else _select(self.fields, value, at)

    def _check_rules(self, value: Any, variables: Variables) -> None:
        if broken := self.broken_rules(value, variables, "fail"):
            raise BrokenContract(*broken)

    def broken_rules(self, value: Any, variables: Variables, otherwise: str) -> list[Violation]:
        rules = (rule for rule in self.rules if rule.otherwise == otherwise)
        verdicts = ((rule, _verdict(rule, {**variables, "reply": value})) for rule in rules)
        return [Violation(f"rule `{r.label}`", "true", got) for r, got in verdicts if got != "true"]

    def raise_declared_error(self, reply: RawReply, variables: Variables) -> None:
        for error, shape in self._errors:
            if reply.status != error.status and (error.status or not 200 <= reply.status < 300):
                continue
            try:
                if error.when and not expressions.holds(
                    error.when, {**variables, "reply": reply.body}
                ):
                    continue
            except ExpressionError:
                continue  # A success lacks the fields that such a rule reads.
            if shape:
                _check_shape(shape, reply.body, "")
            raise Declined(error.name, _select(error.fields, reply.body, ""), reply.status)

    def refuse_undeclared_error(self, body: Any, is_page: bool) -> None:
        """An error inside a 200 may come with defaults, such as 0, in the fields of a success."""
        if self.fields is not None and (signs := error_signs(body)):
            listed = {part for field in self.fields.values() for part in parts_of(field.path)[:1]}
            # A page's fields are a record's.
            refuse_error([name for name in signs if is_page or name not in listed])


def error_signs(body: Any) -> list[str]:
    if not isinstance(body, dict):
        return []
    signs = [name for name in ("error", "errors") if body.get(name)]
    return signs + [name for name in ("success", "ok") if body.get(name) is False]


def refuse_error(signs: list[str]) -> None:
    for name in signs:
        expected = "a success, or an error that the contract declares"
        raise BrokenContract(Violation(f"/{name}", expected, "a business error"))


class ContractCheck:
    def __init__(self, contract: Contract | None, returns: Shape | None = None) -> None:
        self._returns = returns
        shared = [contract] if contract else []
        self._shared = Edition(*shared)
        self._versions = [(v, Edition(*shared, v)) for v in (contract.versions if contract else [])]
        self.editions = [edition for _, edition in self._versions] or [self._shared]

    @property
    def result_schema(self) -> dict[str, Any]:
        """What a checked reply looks like, for a person who has to supply one."""
        fields = self.editions[-1].fields
        if fields is None:
            return self._returns.schema if self._returns else {}
        never_null = {"not": {"type": "null"}}
        return {
            "type": "object",
            "properties": {name: {} if f.null_means else never_null for name, f in fields.items()},
            "required": [name for name, field in fields.items() if not field.optional],
            "additionalProperties": False,
        }

    @property
    def placeholder(self) -> dict[str, str]:
        """The result of a write that only seems to be sent: each field says what it is."""
        return dict.fromkeys(self.result_schema.get("required", ()), "not sent")

    @property
    def null_meanings(self) -> dict[str, str]:
        found: dict[str, str] = {}
        pending = [edition.fields or {} for edition in self.editions]
        while pending:
            for name, field in pending.pop().items():
                found |= {name: field.null_means} if field.null_means else {}
                pending += [field.fields] if field.fields else []
        return found

    def edition_for(self, reply: RawReply) -> Edition | None:
        detected = (edition for version, edition in self._versions if _detects(version, reply))
        return next(detected, None) if self._versions else self._shared

    def open(
        self, reply: RawReply, variables: Variables, *, is_page: bool = False
    ) -> tuple[Edition, Any]:
        """The terms for a successful reply, and its body. Raises what any other reply means."""
        edition = self._successful(reply, variables)
        edition.refuse_undeclared_error(reply.body, is_page)
        if is_page and reply.files:
            raise BrokenContract(Violation("", "a page of records", "a file beside it"))
        if self._returns is None or reply.is_listed:
            return edition, reply.body
        listed = _check_shape(self._returns, reply.body, "", listed=True)
        return edition, exact_json.round_trip(listed)[1]

    def _successful(self, reply: RawReply, variables: Variables) -> Edition:
        self._shared.raise_declared_error(reply, variables)
        matching = [pair for pair in self._versions if _detects(pair[0], reply)]
        if len(matching) == 1:
            matching[0][1].raise_declared_error(reply, variables)
        check_status(reply.status, reply.headers)
        return self._edition(matching, variables) if self._versions else self._shared

    def _edition(self, matching: list[tuple[Version, Edition]], variables: Variables) -> Edition:
        names = " or ".join(version.name for version, _ in self._versions)
        if len(matching) != 1:
            raise BrokenContract(Violation("version", names, "several" if matching else "unknown"))
        version, edition = matching[0]
        if version.until and variables["now"].date() > version.until:
            expired = f"{version.name}, which ended on {version.until}"
            raise BrokenContract(Violation("version", "a current one", expired))
        return edition

    def apply(self, reply: RawReply, variables: Variables) -> Any:
        edition, body = self.open(reply, variables)
        return with_files(edition.apply(body, variables), reply)


def with_files(data: Any, reply: RawReply) -> Any:
    if not reply.files:
        return data
    is_open = isinstance(data, dict) and "files" not in data
    beside = data if is_open else {} if data is None else {"result": data}
    return beside | {"files": list(reply.files)}


def _detects(version: Version, reply: RawReply) -> bool:
    detect = version.detect
    if detect.header:
        found = reply.headers.get(detect.header.lower(), MISSING)
    else:
        found = find(reply.body, detect.field or "")
    return found is not MISSING and detect.equals in (None, templates.as_text(found))
