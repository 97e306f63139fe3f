"""Small helpers that every layer uses."""

from .expressions import Expression
from .logs import Logger, log, private, stack
from .secrets import brief, describe
from .shapes import Shape
