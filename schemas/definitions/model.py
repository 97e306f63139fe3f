"""How a model is declared."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

import httpx
from pydantic import AfterValidator, Field, PlainValidator, model_validator

from stepline.schemas.support import hosts, secrets

from .keywords import ModelKeys
from .parts import Definition, Function, Headers, HttpUrl, Seconds, Secret, import_object

WireFormat = Literal["responses", "chat", "messages", "gemini", "converse", "own"]

VENDORS = ("openai", "anthropic", "azure", "gemini", "vertex", "bedrock")
# Fields of chat completions that Responses lacks.
CHAT_ONLY_OPTIONS = frozenset(
    {
        *("audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"),
        *("max_completion_tokens", "max_tokens", "messages", "modalities", "n", "prediction"),
        *("presence_penalty", "reasoning_effort", "response_format", "seed", "stop", "verbosity"),
        "web_search_options",
    }
)
_KEYS_OF_SOME_VENDORS = {
    "api": ("openai", "azure"),
    "region": ("bedrock", "vertex"),
    "project": ("vertex",),
}
_KEYS_OF_A_CONNECTION = ("base_url", "api_key", "token", "headers", "options", "prompt_caching")
_MAY_BE_EMPTY = ("api", "base_url", "api_key", "region", "project", "provider")
# What OpenAI and Anthropic charge for writing to the cache, relative to plain input.
_CACHE_WRITE_FACTOR = 1.25
_Label = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9:.-]*$")]


class Prices(Definition):
    """What a model costs, in money per million tokens."""

    input: float = Field(ge=0)
    """The price of input tokens."""
    output: float = Field(ge=0)
    """The price of output tokens."""
    cached: float | None = Field(default=None, ge=0)
    """The price of input tokens that are read from the cache. By default it is `input`."""
    cache_write: float | None = Field(default=None, ge=0)
    """The price of input tokens that are written to the cache. By default it is 1.25 times `input`.
    """

    def of(self, usage: Mapping[str, int]) -> float:
        read, written = usage.get("cached_tokens", 0), usage.get("cache_write_tokens", 0)
        writing = self.input * _CACHE_WRITE_FACTOR if self.cache_write is None else self.cache_write
        return (
            (usage.get("input_tokens", 0) - read - written) * self.input
            + read * (self.input if self.cached is None else self.cached)
            + written * writing
            + usage.get("output_tokens", 0) * self.output
        ) / 1e6


def _provider(given: Any) -> Any:
    provider = import_object(given) if isinstance(given, str) else given
    if isinstance(provider, type) or not callable(getattr(provider, "complete", None)):
        raise ValueError("expected an object with `async def complete(self, prompt)`")
    return provider


def _remember_query(url: str) -> str:
    secrets.remember_named(dict(httpx.URL(url).params))
    return url


def _is_for_chat(name: str, value: Any) -> bool:
    """Three options exist in both APIs, in different shapes."""
    if name in ("tools", "tool_choice"):
        parts = value if isinstance(value, list) else [value]
        return any(isinstance(p, dict) and p.get("type") in p for p in parts)
    if name == "stream_options":
        return isinstance(value, dict) and "include_usage" in value
    return name in CHAT_ONLY_OPTIONS


class Model(Definition):
    """A language model, and how Stepline reaches it. In an agent, the name alone is short for a
    model with all the defaults.
    """

    name: str
    """`VENDOR:MODEL`, where the vendor is `openai`, `azure`, `anthropic`, `gemini`, `vertex` or
    `bedrock`. For any server that is compatible with OpenAI's, use `openai:` and a `base_url`. With
    a `provider`, the vendor can be any word.
    """
    api: Literal["responses", "chat"] | None = None
    """Which of OpenAI's APIs to use, for `openai:` and `azure:`. By default it is `responses`. The
    default is `chat` for `openai:` with a `base_url`, for an Azure URL with `/deployments/`, and
    with an option that only chat completions have.
    """
    base_url: Annotated[HttpUrl, AfterValidator(_remember_query)] | None = None
    """The server's URL, if it is not the vendor's own. It may have a query, and for `openai:` its
    path usually ends in `/v1`. A key from the environment is never sent there, unless it is a host
    of the same cloud.
    """
    api_key: Secret | None = None
    """The API key. By default it comes from the vendor's usual environment variable."""
    token: Function | None = None
    """In place of `api_key`, a sync or async function without arguments that returns a bearer
    token. Stepline calls it before each request, so let it keep a token while that is valid. If it
    raises, that is an outage.
    """
    headers: Headers = Field({}, repr=False)
    """Headers to send with every request."""
    region: _Label | None = None
    """The region, for `bedrock:` and `vertex:`. By default it comes from the environment."""
    project: _Label | None = None
    """The Google Cloud project, for `vertex:`. By default it comes from the environment."""
    provider: Annotated[Any, PlainValidator(_provider, json_schema_input_type=str)] = None
    """An object of your own that reaches the model, with the method
    `async def complete(self, prompt)`. In a file, write `module:attribute`.
    """
    context_tokens: int | None = Field(default=None, gt=0)
    """The size of the model's window. With it, Stepline estimates each request before sending it,
    and sends a list of records in parts if it does not fit.
    """
    max_output_tokens: int | None = Field(default=None, gt=0)
    """The longest answer, including the model's thinking. Claude needs a limit, so by default it
    gets 16,384, or a quarter of `context_tokens` but at least 4,096.
    """
    timeout_seconds: Seconds = 120
    """How long one request may take."""
    max_retries: int = Field(default=2, ge=0)
    """How often a request is tried again after a timeout or a server's error."""
    detect_truncation: bool = True
    """Refuses an answer if the provider reports fewer input tokens than the request could have,
    since some of it was then dropped. Turn it off for a server that leaves cached tokens out of its
    count.
    """
    prompt_caching: bool = False
    """Asks the provider to cache the instructions, the tools and each task's conversation so far.
    Writing to the cache costs more than plain input, so leave it off for an agent that runs only a
    few times an hour.
    """
    downstream: str | None = None
    """What quotas call this model. By default it is the `name`."""
    prices: Prices | None = None
    """What the model costs. By default, reports use the prices of the `genai-prices` library, in US
    dollars.
    """
    options: dict[str, Any] = {}
    """Fields to add to each request's body, in the provider's own terms, such as `temperature`. An
    option that is `null` removes a field.
    """

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[ModelKeys]) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        if isinstance(given, dict):
            # In a file, a variable that is empty leaves its key unset.
            return {k: v for k, v in given.items() if k not in _MAY_BE_EMPTY or v not in (None, "")}
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if not (self.model_id and (self.provider or self.vendor in VENDORS)):
            raise ValueError(
                f"expected a name such as {', '.join(f'{v}:MODEL' for v in VENDORS)}; for any "
                "compatible server, use openai:MODEL with base_url, or else give a 'provider'"
            )
        for key in (*_KEYS_OF_A_CONNECTION, *_KEYS_OF_SOME_VENDORS) if self.provider else ():
            if getattr(self, key):
                raise ValueError(f"'{key}' does not reach a 'provider'; give it to that object")
        for key, vendors in _KEYS_OF_SOME_VENDORS.items():
            if getattr(self, key) and self.vendor not in vendors:
                raise ValueError(f"'{key}' applies only to {' and '.join(vendors)}; remove it")
        if self.api_key and self.token:
            raise ValueError("give either 'api_key' or 'token'")
        for name in self.chat_only_options if self.api == "responses" else ():
            raise ValueError(f"only 'api: chat' has the option '{name}'; remove or replace it")
        return self

    @property
    def vendor(self) -> str:
        return self.name.partition(":")[0]

    @property
    def model_id(self) -> str:
        return self.name.partition(":")[2]

    @property
    def chat_only_options(self) -> list[str]:
        return [name for name, value in self.options.items() if _is_for_chat(name, value)]

    @property
    def wire_format(self) -> WireFormat:
        if self.provider:
            return "own"
        if self.vendor in ("openai", "azure"):
            # Azure's older URLs name a deployment, and serve only chat completions.
            is_other = (
                self.base_url if self.vendor == "openai" else "/deployments/" in str(self.base_url)
            )
            return self.api or ("chat" if is_other or self.chat_only_options else "responses")
        if self.vendor == "bedrock":
            return "converse"
        return "messages" if self.is_claude else "gemini"

    @property
    def is_claude(self) -> bool:
        return self.vendor == "anthropic" or "claude" in self.model_id.lower()

    @property
    def price_facts(self) -> dict[str, Any]:
        # An Azure resource has an address of its own, and Azure's prices.
        is_elsewhere = self.base_url and self.vendor != "azure"
        server = f"https://{hosts.origin(self.base_url or '')[1]}" if is_elsewhere else None
        return {
            "server": server,
            "prices": self.prices and self.prices.model_dump(exclude_none=True),
        }

    @property
    def downstream_name(self) -> str:
        return self.downstream or self.name
