"""A worker's Prometheus metrics. Every label comes from the app's definition or a fixed list."""

from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from stepline.schemas.definitions import App, foreign
from stepline.schemas.wire import Event
from stepline.state.journal import Journal, entries

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
_STATUSES = ("completed", "insufficient_information", "failed", "cancelled", "skipped")
_PASSED_OVER = ("filtered", "tombstones", "already_finished", "dead_letters")
_TOKENS = ("input", "output", "cached", "cache_write")
_INTEGRITY = (
    *("records_dropped", "records_unanswered", "truncated_at_gateway", "truncated_at_server"),
    *("context_overflow", "output_cut_off"),
)


class Metrics:
    def __init__(self, app: App) -> None:
        self._app = app
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._totals: dict[tuple[object, ...], float] = {}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"stepline_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"stepline_{name}", meaning, labels, registry=registry)

        self.lag = gauge("lag", "Records that the group has not committed.", "agent")
        self.oldest = gauge("oldest_unfinished_seconds", "Age of the oldest task.", "agent")
        self.tasks = gauge("tasks", "Unfinished tasks on all workers.", "agent", "state")
        self.paused = gauge("paused", "1 while this worker's work is held up.", "agent", "why")
        self.clock_skew = gauge("clock_skew_seconds", "How far this machine is ahead of Redis.")
        self._outcomes = counter("outcomes", "Ended tasks.", "agent", "status")
        self._passed = counter("events_without_task", "Records that made no task.", "agent", "why")
        self._takeovers = counter("takeovers", "Tasks taken from a dead worker.", "agent")
        self._waits = counter("waits", "Times that a task was parked.", "agent")
        self._contracts = counter("contract_failures", "Broken contracts.", "agent", "tool")
        self._integrity = counter("integrity_failures", "Lost or cut input.", "agent", "cause")
        self._tokens = counter("tokens", "Estimated and reported tokens.", "agent", "model", "kind")
        self._used = counter("quota_used", "Calls or tokens admitted.", "downstream", "unit")
        self._deferred = counter("quota_deferrals", "Calls that had to wait.", "downstream")
        self._steps = Histogram(
            "stepline_step_seconds",
            "Duration of steps.",
            ("agent", "kind", "name"),
            buckets=_SECONDS,
            registry=registry,
        )
        # An alert on a rise needs a series that began at zero.
        for name in app.agents:
            for tool in app.tools_used_by(name):
                self._contracts.labels(name, tool)
            for cause in (*_INTEGRITY, entries.UNCONFIRMED):
                self._integrity.labels(name, cause)
        limits = gauge("quota_per_second", "Tightest shared quota.", "downstream", "unit")
        for quota in sorted(app.quotas, key=lambda q: -(q.calls or q.tokens or 0) / q.seconds):
            if quota.per is None:
                limit = limits.labels(quota.downstream, "calls" if quota.calls else "tokens")
                limit.set((quota.calls or quota.tokens or 0) / quota.seconds)

    def _raise_to(self, counter: Counter, total: float, *labels: str) -> None:
        counter.labels(*labels).inc(total - self._totals.get((counter, *labels), 0))
        self._totals[counter, *labels] = total

    def take_counts(self, agent: str, counts: Mapping[str, int]) -> None:
        for counter, names in ((self._outcomes, _STATUSES), (self._passed, _PASSED_OVER)):
            for name in names:
                self._raise_to(counter, counts[name], agent, name)
        self._raise_to(self._takeovers, counts["takeovers"], agent)
        self._raise_to(self._waits, counts["waits"], agent)

    def take_quota_use(self, downstream: str, counts: Mapping[str, int]) -> None:
        for unit in ("calls", "tokens"):
            self._raise_to(self._used, counts[unit], downstream, unit)
        self._raise_to(self._deferred, counts["deferred"], downstream)

    def observer(self, agent: str) -> Callable[[Journal, Event, int], None]:
        def observe(journal: Journal, _: Event, first_new: int) -> None:
            for entry in journal.since_published(first_new):
                if isinstance(
                    entry,
                    entries.StepResult | entries.ModelTurn | entries.CallResult | entries.Failure,
                ):
                    self._observe_step(agent, entry)

        return observe

    def _observe_step(self, agent: str, entry: entries.Entry) -> None:
        kind, name = "step", ""
        if isinstance(entry, entries.AboutCall):
            is_known = entry.tool in self._app.tools or entry.tool in foreign.DECLARED
            kind, name = "tool", entry.tool if is_known else ""
        elif isinstance(entry, entries.AboutModel):
            kind, name = "model", entry.model
            if entry.usage and "model_calls" in entry.usage:
                counts = {n: entry.usage.get(f"{n}_tokens", 0) for n in _TOKENS}
                counts |= {"fewest": entry.sent["fewest_tokens"], "most": entry.sent["most_tokens"]}
                for unit, count in counts.items():
                    self._tokens.labels(agent, name, unit).inc(count)
        self._steps.labels(agent, kind, name).observe(entry.duration_ms / 1000)
        if isinstance(entry, entries.Failure):
            if entry.cause in (entries.UNCONFIRMED, entries.VIOLATION) and kind == "tool" and name:
                self._contracts.labels(agent, name).inc()
            if entry.cause in _INTEGRITY or entry.incident:
                self._integrity.labels(agent, entry.cause).inc()
