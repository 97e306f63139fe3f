"""Which task runs when, and on which worker."""
