"""What a model is told and what it may answer, for the loop and for handlers."""
