"""What an app, its agents and its tools declare, and how that is loaded."""
