"""What travels on Kafka: records, events, task IDs and the messages that we publish."""

from .events import Event, Intake
from .files import File
from .records import Record
