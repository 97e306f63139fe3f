"""What a model provider of your own is given, and what it returns."""

from stepline.agents.models.prompts import (
    Prompt,
    Provider,
    ToolCall,
    ToolOffer,
    ToolResult,
    Turn,
    UserMessage,
)

__all__ = ["Prompt", "Provider", "ToolCall", "ToolOffer", "ToolResult", "Turn", "UserMessage"]
