"""Wraps every data key anew with the first master key. The sealed data stays as it is."""

from stepline.consumers.recovery.keys import restore
from stepline.operators.servers import Servers
from stepline.schemas.errors import SteplineError
from stepline.state.vault.master import VARIABLE
from stepline.state.vault.subject_records import SubjectRecord

from . import inventory


async def rotate(servers: Servers) -> int:
    """Returns the number of data keys."""
    store, vault = servers.store, servers.store.vault
    agents = await inventory.agents_if_intact(servers)
    if not vault.is_on:
        raise SteplineError(f"Encryption is off. Set {VARIABLE} on the workers to turn it on.")
    for agent_id in agents:
        for name, status in (await store.control(agent_id).workers()).items():
            if status.get("master_key") != vault.master.first:
                raise SteplineError(
                    f"The worker {name} wraps new data keys with another master key than this "
                    f"command would. Give both the same {VARIABLE}: the new key, a comma, the old."
                )

    async def rewrap(item: tuple[str, SubjectRecord]) -> int:
        subject, before = item
        keys = {
            label: await vault.master.wrap(await vault.master.unwrap(wrapped, label), label)
            for label, wrapped in before.keys.items()
        }
        await vault.save_keys({**keys})
        after = await vault.records.update(
            subject, lambda now: now.keys.update({k: keys[k] for k in keys.keys() & now.keys})
        )
        # An erasure may have written its tombstone just before.
        await vault.save_keys(dict.fromkeys(keys.keys() - after.keys.keys()))
        return len(keys)

    # A crash can leave a key on Kafka alone, and a later rebuild would put it first.
    await restore(store, await servers.reader())
    count = 0
    async for records in vault.records.with_keys():
        count += sum(await inventory.each(rewrap, records.items()))
    return count
