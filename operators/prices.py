"""What tokens cost: the app's own prices, or else those of the genai-prices library."""

from collections.abc import Mapping
from typing import Any

from stepline.schemas.definitions.model import Prices

_PRICE_LISTS = {"gemini": "google", "vertex": "google", "bedrock": "aws"}


def of(model: str, facts: Mapping[str, Any] | None, usage: Mapping[str, int]) -> float | None:
    """None if the price is unknown. `facts` are the model's `price_facts`."""
    facts = facts or {"server": None, "prices": None}
    if facts["prices"]:
        return Prices(**facts["prices"]).of(dict(usage))
    import genai_prices  # Slow to import.

    provider, _, name = model.partition(":")
    # Some prices rise with the size of a request, so the average request is priced.
    calls = usage.get("model_calls") or 1
    inputs = usage.get("input_tokens", 0)
    read = min(usage.get("cached_tokens", 0), inputs)
    average = genai_prices.Usage(
        input_tokens=-(-inputs // calls),
        output_tokens=-(-usage.get("output_tokens", 0) // calls),
        cache_read_tokens=read // calls,
        cache_write_tokens=min(usage.get("cache_write_tokens", 0), inputs - read) // calls,
    )
    where = (
        {"provider_api_url": facts["server"] + "/v1"}
        if facts["server"]
        else {"provider_id": _PRICE_LISTS.get(provider, provider)}
    )
    try:
        price = genai_prices.calc_price(average, name, **where)
    except LookupError:
        return None
    shares = (
        (price.input_price, inputs, average.input_tokens),
        (price.output_price, usage.get("output_tokens", 0), average.output_tokens),
    )
    return sum(float(money) * tokens / float(priced) for money, tokens, priced in shares if priced)


def total(parts: list[float | None]) -> float | None:
    return None if None in parts else sum(filter(None, parts))
