local id, limit = unpack(ARGV)
local owner, gate = unpack(redis.call('HMGET', task_key(id), 'owner', 'gate'))
return {
  now,
  owner and redis.call('ZSCORE', LEASES, owner),
  redis.call('ZSCORE', DUE, id),
  redis.call('LRANGE', queue_key(gate or ''), 0, limit - 1),
}
