"""The contract of a generated tool covers what is used. Other wrong fields are withheld."""

from functools import reduce
from itertools import dropwhile
from operator import getitem
from typing import Any

from stepline.schemas.definitions import Contract, ContractField
from stepline.schemas.definitions.openapi.document import Node
from stepline.schemas.definitions.openapi.operations import Described, is_json
from stepline.schemas.errors import BrokenContract, ExpressionError, ReadsWithheld, Violation
from stepline.schemas.support import exact_json, expressions
from stepline.schemas.support.shapes import json_type
from stepline.schemas.support.withheld import MARK
from stepline.schemas.wire import files
from stepline.tools.kinds.invoker import RawReply

from .check import ContractCheck, Edition, Fields, Variables, error_signs, refuse_error
from .documented import WITHHELD, Finding, Place, Reviewed, Reviewer
from .pointers import MISSING, find, parts_of, reportable

_ANYTHING: Node = {}
_TEXT: Node = {"type": "string"}


class GeneratedCheck(ContractCheck):
    def __init__(
        self, contract: Contract, described: Described, *, is_write: bool, strict: bool
    ) -> None:
        super().__init__(contract)
        self._described = described
        self._reviewer = Reviewer(described.reply_schemas)
        self._is_write = is_write
        self._strict = strict

    @property
    def placeholder(self) -> dict[str, str]:
        schema = self._schema_for(RawReply(None))
        if self.editions[-1].fields is not None or not schema:
            return super().placeholder
        return dict.fromkeys(self._reviewer.fields_of(schema, "required"), "not sent")

    def is_as_documented(self, reply: RawReply) -> bool:
        return not self._review(reply, is_for_listed_fields=False).faults

    def open(
        self, reply: RawReply, variables: Variables, *, is_page: bool = False
    ) -> tuple[Edition, Any]:
        edition = self._successful(reply, variables)
        if edition.fields is not None and edition.has_shape:
            edition.refuse_undeclared_error(reply.body, is_page)
            return edition, reply.body
        reviewed = self._review(reply, is_for_listed_fields=edition.fields is not None)
        self._refuse_errors(edition, reply, reviewed, variables, is_page)
        findings = [f for f in reviewed.faults if self._strict or f.kind != "unlisted"]
        if edition.fields is None and self._strict and findings:
            raise BrokenContract(*map(_violation, findings))
        body = _without([f.place for f in reviewed.findings if f.kind == "write_only"], reply.body)
        if reviewed.whole is WITHHELD:
            if edition.fields is None and not self._is_write:
                raise BrokenContract(*map(_violation, findings))
            names = self._documented(reply) or ["value"]
            reviewed = Reviewed({MARK: names}, {MARK: names}, lists_fields=True)
        elif reviewed.whole and reviewed.shown == {} and (names := self._documented(reply)):
            # With none of the documented fields, it would pass for an empty result.
            findings.append(Finding((), "a documented field", "only others"))
            reviewed.shown[MARK] = names
        if edition.fields is None:
            reply.withheld = list(map(_violation, findings))
        return _ForOneReply(edition, body, reviewed, findings), reviewed.whole

    def _documented(self, reply: RawReply) -> list[str]:
        return self._reviewer.fields_of(self._schema_for(reply) or _ANYTHING)

    def _schema_for(self, reply: RawReply) -> Node | None:
        """None if the document describes no body."""
        content = self._described.content_of(reply.status)
        kind = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not content:
            return None
        if files.is_file(reply.body):
            return _ANYTHING
        kind = kind if kind in content else next(iter(content))
        if is_json(kind) or "*" in kind:
            return content[kind] or _ANYTHING
        return _TEXT if isinstance(reply.body, str) else content[kind] or _ANYTHING

    def _review(self, reply: RawReply, *, is_for_listed_fields: bool) -> Reviewed:
        if (schema := self._schema_for(reply)) is not None:
            reviewed = self._reviewer.review(reply.body, schema)
            reviewed.lists_fields |= files.is_file(reply.body)
            return reviewed
        if self._is_write or is_for_listed_fields or reply.body in (None, "", {}):
            return Reviewed(reply.body, {}, lists_fields=True)
        finding = Finding((), "no body, as the document describes none", json_type(reply.body))
        return Reviewed(reply.body, {MARK: ["value"]}, [finding], lists_fields=True)

    def _refuse_errors(
        self,
        edition: Edition,
        reply: RawReply,
        reviewed: Reviewed,
        variables: Variables,
        is_page: bool,
    ) -> None:
        for rule in edition.rules_of_errors:
            try:
                expressions.evaluate(rule, {**variables, "reply": reviewed.whole})
            except ReadsWithheld as error:
                raise error.broken_contract() from None
            except ExpressionError:
                continue  # A success lacks the fields that such a rule reads.
        if edition.fields is not None:
            return edition.refuse_undeclared_error(reply.body, is_page)
        # What is read may have an `error` of its own, as a failed job has.
        signs = error_signs(reply.body)
        shown = reviewed.shown if reviewed.lists_fields else {}
        is_data = signs and MARK not in shown and set(signs) < shown.keys()
        return refuse_error(signs if self._is_write or is_page or not is_data else [])


class _ForOneReply(Edition):
    def __init__(
        self, terms: Edition, body: Any, reviewed: Reviewed, findings: list[Finding]
    ) -> None:
        self.__dict__ |= terms.__dict__
        self._body = body
        self._reviewed = reviewed
        self._findings = findings

    def apply(self, value: Any, variables: Variables, at: str = "", pointer: str = "") -> Any:
        given = find(self._body, pointer)
        self._check_shapes(given, at)
        if self.fields is not None:
            base = parts_of(pointer)
            within = (f for f in self._findings if list(map(str, f.place[: len(base)])) == base)
            if used := [f for f in within if _is_listed(self.fields, f.place[len(base) :], f)]:
                raise BrokenContract(*map(_violation, used))
            data = self._listed(given, at)
        elif (data := find(self._reviewed.shown, pointer)) is MISSING:
            raise BrokenContract(Violation(at, "a field that the document lists", "another"))
        elif not (pointer or self._reviewed.lists_fields):
            data = {"value": data}
        self._check_rules(value, variables)
        return data


def _without(places: list[Place], body: Any) -> Any:
    body = exact_json.copy(body) if places else body
    for *way, name in places:
        del reduce(getitem, way, body)[name]
    return body


def _is_listed(fields: Fields, place: Place, found: Finding) -> bool:
    return any(_covers(field, place, found) for field in fields.values())


def _covers(field: ContractField, place: Place, found: Finding) -> bool:
    path = parts_of(field.path)
    if any(step != str(other) for step, other in zip(path, place, strict=False)):
        return False
    if len(place) <= len(path):
        # The field's own `optional` and `null_means` say whether it may be absent or null.
        return found.actual not in ("missing", "null")
    rest = tuple(dropwhile(lambda step: isinstance(step, int), place[len(path) :]))
    return field.fields is None or not rest or _is_listed(field.fields, rest, found)


def _violation(found: Finding) -> Violation:
    return Violation(reportable(found.place), found.expected, found.actual)
