"""A task's journal and the types of its entries."""

from .journal import Journal
