"""A task's journal and the types of its entries."""
