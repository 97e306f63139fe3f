"""Opens Redis, single or Cluster, and says whether it would keep what it is given."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError, ResponseError

from stepline.schemas.errors import SteplineError
from stepline.schemas.support import describe
from stepline.schemas.support.secrets import redact

from .sentinels import Sentinels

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
    # One whose host is down must not use up the time of the batch that asks them all.
    patience = {"socket_timeout": 1, "socket_connect_timeout": 1}
    sentinels: Any = Sentinels(
        [(address.hostname or "", address.port or 26379) for address in addresses],
        sentinel_kwargs=shared | own_login | patience | {"ssl": uses_tls},
    )
    return SentinelConnectionPool(name, sentinels, ssl=uses_tls, **shared)  # type: ignore[no-untyped-call]


async def info(client: Client, *sections: str) -> list[dict[str, Any]]:
    """Of each primary."""
    if not isinstance(client, RedisCluster):
        return [await client.info(*sections)]
    return [await client.info(*sections, target_nodes=node) for node in client.get_primaries()]


async def durability_risks(client: Client) -> list[str]:
    # Managed services forbid CONFIG, but not INFO.
    nodes, risks = await info(client, "persistence", "memory"), []
    if not all(node.get("aof_enabled") for node in nodes):
        risks.append("A restart of Redis would lose journals. Set appendonly yes.")
    else:
        try:
            if (await client.config_get("appendfsync")).get("appendfsync") != "always":
                risks.append(
                    "A crash of Redis's host would lose recent steps. Set appendfsync always."
                )
        except ResponseError:
            risks.append(
                "Redis does not allow CONFIG GET. Make sure that it has appendfsync always."
            )
    for policy in sorted({node.get("maxmemory_policy", "noeviction") for node in nodes}):
        if policy.startswith("allkeys"):
            risks.append(
                f"Redis has the policy {policy}, so it may evict any key. If it does, writes pause "
                "until you rebuild it. Set maxmemory-policy noeviction."
            )
        elif policy != "noeviction":
            risks.append(
                f"Redis has the policy {policy}. Writes are safe, but when it is full it may evict "
                "the counts of quotas, budgets and costs. Set maxmemory-policy noeviction."
            )
    return risks
