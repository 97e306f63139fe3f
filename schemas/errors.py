"""The error tree. Each message names the cause and, where there is one, the fix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_IDS_NAMED = 20


# Failures that users see.


class SteplineError(Exception):
    """The base class of every error that Stepline raises on purpose."""


class DefinitionError(SteplineError):
    """An app, agent or tool is defined wrongly."""


class BadEvent(SteplineError):
    """A record cannot become a task, so it becomes a dead letter."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class TooLarge(SteplineError):
    """Kafka will not take a record of this size."""


class Damaged(SteplineError):
    """A batch of records on Kafka cannot be decoded."""


class Erased(SteplineError):
    """The data belongs to a customer who has been erased."""

    def __init__(self, message: str = "Its subject has been erased.") -> None:
        super().__init__(message)


class Altered(SteplineError):
    """Sealed data was changed, or moved to where it does not belong."""


class ExpressionError(SteplineError):
    """A rule could not be evaluated, for instance because a field is missing."""

    #: The cause without any value, which the message may quote.
    missing = "it could not be evaluated"
    is_missing_field = False


class JsonError(ValueError):
    """Bytes are not acceptable JSON, or a value cannot be written as JSON."""


class Problem(NamedTuple):
    place: Sequence[str | int]
    message: str
    expected: str
    actual: str


class ShapeError(ValueError):
    """A value does not have the expected shape."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(
            "; ".join(f"at /{'/'.join(map(str, p.place))}: {p.message}" for p in problems)
        )
        self.problems = problems


# A step has failed for good.


class StepFailed(SteplineError):
    """A step or a call failed for good. Unless a handler catches this, the task fails."""

    def __init__(self, message: str, *, cause: str = "step_failed", step: str = "") -> None:
        super().__init__(message)
        self.cause = str(cause)
        """A short name for the kind of failure, such as `outage` or `stale`."""
        self.step = step
        """The path of the step in the task's journal, if it is known."""


class BusinessError(StepFailed):
    """A tool answered with an error that its contract declares, such as "no such item"."""

    def __init__(self, name: str, data: dict[str, object], step: str = "") -> None:
        super().__init__(f"The answer is: {name}.", cause="business_error", step=step)
        self.name = name
        """The error's name in the contract."""
        self.data = data
        """The fields that the contract lists for this error."""


class Dropped(StepFailed):
    def __init__(self, what: str, **details: Any) -> None:
        reason = f"The request was stopped at the hop `request`, because {what}."
        super().__init__(reason, cause="records_dropped")
        self.details = {"hop": "request", **details}


# An attempt had no effect.


class Unavailable(SteplineError):
    """Raise this when a service is down and the request had no effect.

    Stepline treats it as an outage: the task waits, and the call is made again.
    """

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds after which the service asked to be tried again, if it said."""


class KafkaIsSlow(Unavailable):
    """It takes connections, but did not answer in time."""


class RegistryUnavailable(Unavailable):
    """A schema cannot be had for now."""


class Locked(Unavailable):
    """A master key or a data key that is needed cannot be had for now."""


class Held(Unavailable):
    """Nothing was sent, and nothing may be for `retry_after` seconds. The service may be well."""


class CredentialRefused(Unavailable):
    """A new token may help."""


class Barred(Unavailable):
    """Usually the key or the address is wrong, but a filter may turn one request away like this."""


class RateLimited(Unavailable):
    #: The most tokens that the account may use in one window, if the provider says so.
    token_limit: int | None = None


class Refused(SteplineError):
    """Raise this in a tool that declines a call and has had no effect.

    The model is shown the message.
    """


class RefusedByServer(Refused):
    def __init__(self, status: int) -> None:
        super().__init__(f"The server refused the call with HTTP {status}.")
        self.status = status


class Declined(RefusedByServer):
    """A business error that the contract declares. It is a valid answer."""

    def __init__(self, name: str, data: dict[str, Any], status: int) -> None:
        super().__init__(status)
        self.args = (f"The answer is: {name}.",)
        self.name = name
        self.data = data


class GrantGone(Exception):
    """One user may no longer use a tool."""


class TryAgain(Exception):
    """The attempt had no effect and says nothing about the service. Make the next one now."""


class TooLateToSend(Exception):
    """The send-by time of a write's intent has passed, so nothing was sent."""


# An attempt may have had an effect.


class Uncertain(Exception):
    """The request may have had its effect, and the fault may be the server's or its own."""

    def __init__(
        self,
        message: str,
        *,
        retry: bool = True,
        outage: bool = False,
        own: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.retry = retry
        # At most one of these is known: the server is down, or this request is at fault.
        self.outage = outage
        self.own = own
        self.retry_after = retry_after


class NoReply(Uncertain):
    """The request left, and the connection then broke or timed out."""


class Rejected(Uncertain):
    """The same request will never pass. The cause may lie in it, or in the agent's settings."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message, retry=False)
        # The whole error in lower case, to learn from it which field was refused.
        self.complaint = complaint


class Violation(NamedTuple):
    """It names places and types, and never a value."""

    path: str
    expected: str
    actual: str


class BrokenContract(Exception):
    """A reply came, but it cannot be trusted."""

    def __init__(self, *violations: Violation) -> None:
        self.violations = list(dict.fromkeys(violations))
        found = ((v.path or "the reply", v.expected, v.actual) for v in self.violations)
        super().__init__("; ".join("{}: expected {}, got {}".format(*each) for each in found))


class ReadsWithheld(ExpressionError):
    """A rule reads a field that its reply did not confirm."""

    def __init__(self, name: str) -> None:
        # Its name may be data, as in a map by customer.
        self.field = name if name.isidentifier() else "*"
        self.missing = f"it reads the field '{self.field}', which was withheld as unconfirmed"
        super().__init__(self.missing)

    def broken_contract(self) -> BrokenContract:
        return BrokenContract(
            Violation(f"field `{self.field}`", "a confirmed value", "a withheld one")
        )


class ReplyTooLarge(BrokenContract):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(Violation("", f"at most {max_bytes} bytes", "more"))


class RecordsLost(BrokenContract):
    """`details` has the `hop`, the count `at_source`, and the `ids` concerned."""

    def __init__(self, *violations: Violation, **details: Any) -> None:
        super().__init__(*violations)
        self.details = details
        expected = "" if details.get("expected") is None else f" of {details['expected']}"
        ids = f"; IDs: {name_some(details['ids'])}" if details["ids"] else ""
        self.args = (
            f"hop {details['hop']}, {details['at_source']}{expected} records{ids}; {self}",
        )


def name_some(ids: list[str]) -> str:
    more = f" and {len(ids) - _IDS_NAMED} more" if len(ids) > _IDS_NAMED else ""
    return ", ".join(ids[:_IDS_NAMED]) + more


# A run takes another way than to its result.


class Suspended(Exception):
    """The run ended without a result: it waits, or it was cancelled or handed over."""


class OwnershipLost(Exception):
    """Another worker has taken the task over, so nothing more may be stored for it."""


class UnusableJournal(Exception):
    """The task cannot go on with this journal and this code. It is kept as it is."""


class CodeChanged(UnusableJournal):
    def __init__(self, difference: str) -> None:
        super().__init__(
            f"The journal {difference}. Deploy code that takes the journaled steps (it can branch "
            "on task.version), or cancel the task."
        )


class Skipped(Exception):
    def __init__(self, cause: Any, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


class WrongAnswer(Exception):
    """The model was told what is wrong, and gets another turn."""


class PromptTooLarge(Exception):
    """The request or its answer did not fit, and the caller said that it can send less."""


# A stream breaks off.


class Disconnected(Exception):
    """A stream's source is gone."""


class CursorRefused(Disconnected):
    """It will not go on from where we left off."""
