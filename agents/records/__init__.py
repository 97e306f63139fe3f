"""Lists of records on their way to a model: fitting, batches, and the count at each hop."""
