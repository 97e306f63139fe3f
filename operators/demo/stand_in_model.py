"""Fixed rules that answer like a chat model. No language model is involved."""

from typing import Any

import orjson

_QUERY_CHARS = 200


def next_turn(messages: list[dict[str, Any]]) -> tuple[str, int, dict[str, Any]]:
    """The ticket's ID, the round, and a chat completion."""
    ticket = orjson.loads(messages[1]["content"])["data"]
    results = {
        message["tool_call_id"]: orjson.loads(message["content"]).get("data", {})
        for message in messages
        if message["role"] == "tool"
    }
    calls = _calls(ticket, results)
    message = {
        "role": "assistant",
        "content": None if calls else "Answered the ticket and mailed the customer.",
        "tool_calls": [
            {"id": name, "function": {"name": name, "arguments": orjson.dumps(given).decode()}}
            for name, given in calls.items()
        ],
    }
    round = 1 + sum(earlier["role"] == "assistant" for earlier in messages)
    # Made-up counts, at three bytes a token.
    usage = {
        "prompt_tokens": len(orjson.dumps(messages)) // 3,
        "completion_tokens": len(orjson.dumps(message)) // 3,
    }
    choice = {"message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return ticket["id"], round, {"choices": [choice], "usage": usage}


def _calls(ticket: dict[str, Any], results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    if not results:
        return {
            "customer": {"customer": ticket["customer"]},
            "search": {"query": ticket["text"][:_QUERY_CHARS]},
        }
    if "order" in ticket and "refund" not in results:
        return {"refund": {"order": ticket["order"], "amount": ticket["amount"]}}
    article = results["search"].get("article", "We will come back to you.")
    text = "We have refunded the second charge." if results.get("refund") else article
    if "reply" not in results:
        return {"reply": {"ticket": ticket["id"], "text": text}}
    if "mail" not in results:
        return {"mail": {"to": results["customer"].get("email", ""), "text": text}}
    return {}
