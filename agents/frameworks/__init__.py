"""What the integrations with other agent frameworks share. `stepline.integrations` offers it."""
