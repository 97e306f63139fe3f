"""Expected failures. Each message names the cause and, where there is one, the fix."""


class SteplineError(Exception):
    """The base of every failure that Stepline expects."""


class DefinitionError(SteplineError):
    """An app, agent or tool is defined wrongly."""


class Unavailable(SteplineError):
    """A service is down and the request had no effect. Work pauses and tries again."""

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refused(SteplineError):
    """A tool declined a call, which had no effect. The model is shown the message."""


class StepFailed(SteplineError):
    """A step failed for good. Unless a handler catches this, the task fails."""

    def __init__(self, message: str, *, cause: str = "step_failed", step: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.step = step


class BadEvent(SteplineError):
    """A record cannot become a task, so it becomes a dead letter."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class BusinessError(StepFailed):
    """A tool answered with an error that its contract declares, such as "no such item"."""

    def __init__(self, name: str, data: dict[str, object], step: str = "") -> None:
        super().__init__(f"The answer is: {name}.", cause="business_error", step=step)
        self.name = name
        self.data = data
