"""Whether and when a call may be made, and what of its text a model sees."""
