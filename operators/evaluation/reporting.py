"""The report of an evaluation, its differences from a saved one, and its form for CI."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from stepline.operators import prices
from stepline.schemas.errors import JsonError, SteplineError
from stepline.schemas.support import exact_json

from .running import Trial

Report = dict[str, Any]
_VERSION = 1
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def of(trials: list[Trial], pass_rate: float) -> Report:
    passed = sum(trial.miss is None for trial in trials)
    return {
        "version": _VERSION,
        "is_met": passed / len(trials) >= pass_rate,
        "passed": passed,
        "total": len(trials),
        "tokens": sum(trial.tokens for trial in trials),
        "cost": prices.total([trial.cost for trial in trials]),
        "trials": [dict(vars(trial)) for trial in trials],
    }


def saved(path: Path) -> Report:
    try:
        report = exact_json.loads(path.read_bytes(), max_depth=2 * exact_json.MAX_DEPTH)
        fields = {field.name for field in dataclasses.fields(Trial)}
        if report["version"] == _VERSION and all(t.keys() >= fields for t in report["trials"]):
            return dict(report)
    except OSError as error:
        raise SteplineError(f"Cannot read {path}: {error.strerror}.") from None
    except (JsonError, LookupError, TypeError, AttributeError):
        pass
    raise SteplineError(f"{path} is not a run that `stepline eval --save` wrote.")


def _by_case(report: Report) -> dict[str, list[Report]]:
    cases = defaultdict(list)
    for trial in report["trials"]:
        cases[trial["case"]].append(trial)
    return cases


def comparison(before: Report, after: Report) -> Report:
    """Tokens and cost are for one run of each case that both have."""
    sides = {"before": _by_case(before), "after": _by_case(after)}
    old, new = sides.values()
    shared, changes = [name for name in new if name in old], []
    for name in shared:
        views = {side: _view(cases[name]) for side, cases in sides.items()}
        digests = [{k: exact_json.digest(v) for k, v in view.items()} for view in views.values()]
        if differs := [part for part, digest in digests[0].items() if digest != digests[1][part]]:
            changes.append({"case": name, "differs": differs} | views)

    def spent(cases: dict[str, list[Report]], measure: str) -> float | None:
        shares = ((t[measure], len(cases[name])) for name in shared for t in cases[name])
        return prices.total([value and value / runs for value, runs in shares])

    return {
        "changes": changes,
        "new_cases": [name for name in new if name not in old],
        "removed_cases": [name for name in old if name not in new],
        **{m: {side: spent(own, m) for side, own in sides.items()} for m in ("tokens", "cost")},
    }


def _view(trials: list[Report]) -> Report:
    """Each part has the values that the runs gave, once each."""
    view: Report = {"pass_rate": round(sum(t["miss"] is None for t in trials) / len(trials), 3)}
    for part in ("status", "output", "calls"):
        values = {exact_json.digest(trial[part]): trial[part] for trial in trials}
        view[part] = [values[digest] for digest in sorted(values)]
    return view


def as_junit(report: Report, suite: str) -> bytes:
    def text(value: Any) -> str:
        plain = value if isinstance(value, str) else exact_json.dumps(value).decode()
        return _NOT_IN_XML.sub("\ufffd", plain)

    root = ElementTree.Element("testsuites")
    counts = {"tests": report["total"], "failures": report["total"] - report["passed"], "errors": 0}
    tests = ElementTree.SubElement(root, "testsuite", {k: str(n) for k, n in counts.items()})
    tests.set("name", text(suite))
    for name, trials in _by_case(report).items():
        for number, trial in enumerate(trials, 1):
            title = f"{name} [{number}]" if len(trials) > 1 else name
            about = {"classname": text(suite), "name": text(title), "time": str(trial["seconds"])}
            test = ElementTree.SubElement(tests, "testcase", about)
            if trial["miss"]:
                failure = ElementTree.SubElement(test, "failure", message=text(trial["miss"]))
                failure.text = text({k: trial[k] for k in ("output", "calls", "unanswered")})
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
