"""A real SMTP server that keeps what it is sent."""

import contextlib
import email
import email.policy

from aiosmtpd.controller import Controller

from stepline.operators.local.processes import free_ports


class Mailbox:
    def __init__(self):
        (self.port,) = free_ports(1)
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.messages = []
        self.recipients = []
        self.hangs_up = False

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.SMTP))
        self.recipients += envelope.rcpt_tos
        if self.hangs_up:
            server.transport.abort()
        return "250 OK"


@contextlib.contextmanager
def mail_server():
    mailbox = Mailbox()
    controller = Controller(mailbox, hostname="127.0.0.1", port=mailbox.port)
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
