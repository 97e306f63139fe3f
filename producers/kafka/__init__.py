"""Talking to Kafka."""

from .connection import client_options
from .reader import Reader, reading
from .sender import Outgoing, Sender
