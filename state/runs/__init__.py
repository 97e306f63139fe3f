"""Durable steps: how a task's code runs on its journal."""

from .run import Run
from .waiting import LONGEST_PAUSE_SECONDS, Outage, Slots, Wait
