"""What a task has to do with others: its key's later events, signals, and children."""
