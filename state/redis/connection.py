"""Opens Redis, single or Cluster, and says whether it would keep what it is given."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe
from stepline.schemas.support.secrets import redact

Client = Redis | RedisCluster
# RedisClusterException is not a RedisError.
FAULTS = (RedisError, RedisClusterException, OSError)


async def connect(url: str) -> Client:
    # Retries are ours, so that they are reported and keep to one rule.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "protocol": 2}
    try:
        is_watched = url.partition(":")[0].endswith("+sentinel")
        pool = (
            _through_sentinels(url, options)
            if is_watched
            else BlockingConnectionPool.from_url(url, **options)
        )
        single = Redis.from_pool(pool)
        try:
            if not (await single.info("cluster")).get("cluster_enabled"):
                return single
        except BaseException:
            await single.aclose()
            raise
        await single.aclose()
        return await RedisCluster.from_url(url, **options).initialize()
    except (*FAULTS, ValueError) as error:
        raise SteplineError(
            f"Cannot use Redis at {redact(url)}: {describe(error)}\n"
            "Check STEPLINE_REDIS, or start local servers with `stepline dev`."
        ) from None


def _through_sentinels(url: str, options: dict[str, Any]) -> SentinelConnectionPool:
    """`redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/NAME`, or `rediss+` for TLS."""
    parts = urlsplit(url)
    login, _, hosts = parts.netloc.rpartition("@")
    if not (name := parts.path.strip("/")):
        raise ValueError("end the URL with the name under which the sentinels know the primary")
    scheme = parts.scheme.removesuffix("+sentinel")
    shared: dict[str, Any] = options | dict(parse_url(f"{scheme}://{login}@host?{parts.query}"))
    del shared["host"]
    uses_tls = shared.pop("connection_class", None) is not None
    own_login = {n: shared.pop(f"sentinel_{n}", None) for n in ("username", "password")}
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinels: Any = Sentinel(
        [(address.hostname or "", address.port or 26379) for address in addresses],
        sentinel_kwargs=shared | own_login | {"ssl": uses_tls, "socket_timeout": 1},
    )
    return SentinelConnectionPool(name, sentinels, ssl=uses_tls, **shared)  # type: ignore[no-untyped-call]


async def durability_risks(client: Client) -> list[str]:
    try:
        config = {}
        for name in ("appendonly", "appendfsync", "maxmemory-policy"):
            config.update(await client.config_get(name))
    except RedisError:
        return [
            "Redis does not allow CONFIG GET, so its durability is unknown. Make sure that it "
            "has appendonly yes, appendfsync always and maxmemory-policy noeviction."
        ]
    risks = []
    if config.get("appendonly") != "yes":
        risks.append("A restart of Redis would lose journals. Set appendonly yes.")
    elif config.get("appendfsync") != "always":
        risks.append("A crash of Redis's host would lose recent steps. Set appendfsync always.")
    if config.get("maxmemory-policy") != "noeviction":
        risks.append("Redis may evict journals when it is full. Set maxmemory-policy noeviction.")
    return risks
