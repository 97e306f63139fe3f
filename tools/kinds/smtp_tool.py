"""A tool that sends one plain-text mail, as a reply in the sender's thread."""

import contextlib
import re
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, parseaddr
from typing import Any

import aiosmtplib

from stepline.schemas.definitions import ToolExecution
from stepline.schemas.definitions.access import Basic
from stepline.schemas.definitions.sources import Smtp
from stepline.schemas.errors import Refused, Unavailable, Uncertain
from stepline.schemas.support import describe, hosts

from .invoker import Attempt, Invoker, RawReply, closed_shape

_ADDRESS = re.compile(r"[A-Za-z0-9!#$&'*+/=?^_`{|}~.-]{1,64}@[A-Za-z0-9.-]{1,255}")
_MESSAGE_ID = re.compile(r"<?([!-;=?-~]{1,900})>?")


class SmtpTool(Invoker):
    description = "Send a mail."
    parameters = {
        "type": "object",
        "required": ["to", "subject", "text"],
        "properties": {
            "to": {"type": "string", "description": "One address."},
            "subject": {"type": "string"},
            "text": {"type": "string"},
            "in_reply_to": {"type": "string", "description": "The Message-ID to answer."},
            "references": {"type": "string", "description": "That mail's References."},
        },
    }

    def __init__(self, smtp: Smtp, login: Basic | None, execution: ToolExecution) -> None:
        self._smtp = smtp
        self._login = login
        self._execution = execution
        self._sender = parseaddr(smtp.sender)[1]
        self._shape = closed_shape(self.parameters)

    def check(self, arguments: dict[str, Any]) -> None:
        self._shape.parse(arguments)
        self._compose(arguments, "check")

    def _compose(self, arguments: dict[str, Any], key: str) -> EmailMessage:
        if not _ADDRESS.fullmatch(arguments["to"]):
            raise ValueError("at /to: expected one plain address, such as name@example.com")
        # Encoded words are defused, since the mail library would decode line breaks out of them.
        subject = " ".join(arguments["subject"].split()).replace("=?", "= ?")
        message = EmailMessage(SMTP.clone(cte_type="7bit"))
        if parent := _message_ids(arguments, "in_reply_to")[:1]:
            earlier = _message_ids(arguments, "references")
            message["In-Reply-To"] = parent[0]
            message["References"] = " ".join(dict.fromkeys([*earlier, *parent]))
            subject = subject if subject.lower().startswith("re:") else f"Re: {subject}"
        message["From"], message["To"] = self._smtp.sender, arguments["to"]
        message["Subject"], message["Date"] = subject, formatdate(usegmt=True)
        message["Message-ID"] = f"<{key}@{self._sender.partition('@')[2]}>"
        # Asks other robots not to answer this one.
        message["Auto-Submitted"] = "auto-replied" if parent else "auto-generated"
        message.set_content(arguments["text"])
        return message

    async def invoke(self, attempt: Attempt) -> RawReply:
        message = self._compose(attempt.arguments, attempt.context.idempotency_key)
        scheme, host, port = hosts.origin(self._smtp.url)
        client = aiosmtplib.SMTP(
            hostname=host,
            port=port,
            use_tls=scheme == "smtps",
            start_tls=scheme == "smtp" and self._smtp.require_tls,
            timeout=self._execution.timeout_seconds,
        )
        with contextlib.closing(client):
            await self._address(client, attempt.arguments["to"])
            if attempt.last_check:
                attempt.last_check()
            try:
                await client.data(message.as_bytes())
            except aiosmtplib.SMTPDataError as error:
                raise _turned_away(error) from None
            except (aiosmtplib.SMTPException, OSError) as error:
                raise Uncertain(f"the mail server did not confirm: {describe(error)}") from None
            with contextlib.suppress(aiosmtplib.SMTPException, OSError):
                await client.quit(timeout=1)
        return RawReply({"message_id": str(message["Message-ID"])})

    async def _address(self, client: aiosmtplib.SMTP, recipient: str) -> None:
        """Everything before the mail's content, up to which nothing can have been delivered."""
        try:
            await client.connect()
            if self._login:
                await client.login(self._login.user, self._login.password.get_secret_value())
            await client.mail(self._sender)
            await client.rcpt(recipient)
        except aiosmtplib.SMTPRecipientRefused as error:
            raise _turned_away(error) from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise Unavailable(f"cannot use the mail server: {describe(error)}") from None


def _message_ids(arguments: dict[str, Any], name: str) -> list[str]:
    found = [_MESSAGE_ID.fullmatch(part) for part in arguments.get(name, "").split()]
    if not all(match and "=?" not in match[1] for match in found):
        raise ValueError(f"at /{name}: expected Message-IDs, such as <1@example.com>")
    return [f"<{match[1]}>" for match in found if match]


def _turned_away(error: aiosmtplib.SMTPResponseException) -> Exception:
    if error.code < 400:
        return Uncertain("the mail server's answer cannot be read")
    if error.code < 500 or error.code == 530:
        return Unavailable(f"the mail server answers {error.code}")
    return Refused(f"The mail server refused the mail with code {error.code}.")
