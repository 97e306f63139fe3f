local worker, lease_ms, lapsed_before, limit = unpack(ARGV)

-- A lease is renewed only once a tenth of it has passed, so an idle worker writes nothing.
local held = {}
local lease_ends = tonumber(redis.call('ZSCORE', LEASES, worker))
if lease_ends and lease_ends - now < 0.9 * lease_ms then
  held = redis.call('HGETALL', held_key(worker))
  if #held > 0 then
    redis.call('ZADD', LEASES, now + lease_ms, worker)
  else
    redis.call('ZREM', LEASES, worker)
  end
end

for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', LEASES, 0, lapsed_before)) do
  for _, id in ipairs(redis.call('HKEYS', held_key(lapsed))) do
    local task = task_key(id)
    if redis.call('HGET', task, 'owner') == lapsed then
      redis.call('HINCRBY', task, 'takeovers', 1)
      -- From its second crash on, a task says when it begins. Until then it has done no harm.
      local crashes, alone = unpack(redis.call('HMGET', task, 'crashes', 'alone'))
      if alone or (tonumber(crashes) or 0) < 2 then redis.call('HINCRBY', task, 'crashes', 1) end
      if alone == '1' then redis.call('HINCRBY', task, 'strikes', 1) end
      disown(id, lapsed)
      make_ready(id)
    end
  end
  redis.call('DEL', held_key(lapsed))
  redis.call('ZREM', LEASES, lapsed)
end

local function first_score(key, above)
  return redis.call('ZRANGEBYSCORE', key, above, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2] or false
end

return {
  now,
  redis.call('ZRANGEBYSCORE', DUE, 0, now, 'WITHSCORES', 'LIMIT', 0, limit),
  held,
  first_score(DUE, now + 1),
  first_score(LEASES, 0),
  lease_ends and 1 or 0,
  redis.call('ZCARD', OUTAGE),
}
