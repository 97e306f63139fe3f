"""Daily budgets, per agent and per task type."""

from collections.abc import Sequence

from stepline.schemas.definitions import Model
from stepline.schemas.definitions.limits import Budget
from stepline.schemas.errors import StepFailed
from stepline.schemas.support import clock
from stepline.schemas.wire import Event, task_ids
from stepline.state.journal.entries import Asked
from stepline.state.runs import Run
from stepline.tools import questions

_DAY_MS = 86_400_000


class Spending:
    """The budgets as they apply to one task."""

    def __init__(self, budgets: Sequence[Budget], run: Run, event: Event) -> None:
        self._budgets = [b for b in budgets if b.task_type in (None, event.task_type)]
        self._run = run
        self._agent_id = task_ids.split(event.task_id)[0]

    def _today(self) -> str:
        return clock.to_text(self._run.journal.now_ms())[:10]

    async def add(self, **amounts: float) -> None:
        meters = self._run.journal.store.meters
        if meters and self._budgets:
            named = {
                _counter(b, unit): amounts.get(unit, 0) for b in self._budgets for unit in b.limits
            }
            await meters.spend(self._agent_id, self._today(), named)

    async def model_to_use(self) -> Model | None:
        """The cheaper model of the last budget that is spent, if there is one."""
        models = [budget.model for budget in await self._spent() if budget.model]
        return models[-1] if models else None

    async def allow_call(self, *, writes: bool) -> None:
        spent = await self._spent()
        if writes and any(budget.then == "read_only" for budget in spent):
            reason = "Today's budget is spent, so only reading is allowed. Nothing was sent."
            raise StepFailed(reason, cause="over_budget")

    async def _spent(self) -> list[Budget]:
        """Those that are used up. Parks the task while a person decides on one that asks."""
        meters = self._run.journal.store.meters
        if not (meters and self._budgets):
            return []
        totals = await meters.spend(self._agent_id, self._today(), {})
        spent = []
        for budget in self._budgets:
            for unit, limit in budget.limits.items():
                if (total := totals.get(_counter(budget, unit), 0)) >= limit:
                    spent.append(budget)
                    if budget.then == "ask":
                        await self._ask(budget, f"{total:g} of {limit:g} {unit}")
        return spent

    async def _ask(self, budget: Budget, figures: str) -> None:
        run, journal = self._run, self._run.journal
        path = f"/budget-{self._today()}.{journal.generation}"
        whose = f"task type '{budget.task_type}'" if budget.task_type else "agent"
        reason = f"The {whose} has used {figures} today. Approve to let this task go on."
        midnight = (journal.now_ms() // _DAY_MS + 1) * _DAY_MS
        await questions.ask(run, Asked(path=path, kind="budget", reason=reason), midnight)
        _, decision = await questions.answer(
            run, path, "over budget; see `stepline approvals list`"
        )
        if decision and not decision.approved:
            raise StepFailed(f"{decision.by} refused to exceed the budget.", cause="over_budget")


def _counter(budget: Budget, unit: str) -> str:
    return f"{unit}:{budget.task_type or ''}"
