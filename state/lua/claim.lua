-- For each call:
enter(KEYS[1])
local id, worker, token, lease_ms, stalls_after, newest_format = unpack(ARGV, 1, 6)
local task = task_key(id)

local function take()
  redis.call('HSET', task, 'status', 'running', 'owner', worker, 'token', token,
    'updated', NOW, 'stalls_after', stalls_after)
  redis.call('HSET', held_key(worker), id, token)
  -- Renewing is left to the sweep, which also finds the tasks that a worker has forgotten.
  if is_first(worker, LEASES)
    and (tonumber(redis.call('ZSCORE', LEASES, worker)) or 0) < now + lease_ms / 2 then
    redis.call('ZADD', LEASES, now + lease_ms, worker)
  end
end

return witnessed(ARGV, function(intact)
  if not intact then return end
  -- These are given with a new task. The arguments of `create` begin with the third.
  local first_entry, max_queue, _, label, _, fingerprint, new_gate = unpack(ARGV, 7, 13)
  local stored_format, status, holder, stored_fingerprint, gate, stepped_out = unpack(
    redis.call('HMGET', task, 'format', 'status', 'token', 'fingerprint', 'gate', 'stepped_out'))

  if not stored_format then
    if not fingerprint then
      redis.call('ZREM', DUE, id)
      return 'gone'
    end
    local marker = find_marker(id)
    if marker then
      return string.find(fingerprint, marker.fingerprint, 1, true) == 1 and 'finished' or 'conflict'
    end
    if is_outdated(label) then return 'erased' end
    if redis.call('LLEN', queue_key(new_gate)) > tonumber(max_queue) then return 'full' end
    redis.call('RPUSH', journal_key(id), first_entry)
    if not create(id, 1, unpack(ARGV, 9, 16)) then
      local head = redis.call('LINDEX', queue_key(new_gate), 0)
      if redis.call('ZSCORE', OUTAGE, head) then redis.call('ZADD', OUTAGE, 0, id) end
      local its_status, listens = unpack(redis.call('HMGET', task_key(head), 'status', 'listens'))
      if its_status ~= 'waiting' or listens ~= '1' then return 'parked' end
      -- This worker goes on with the head. Another does so only if this one has not, a second later.
      redis.call('HSET', task_key(head), 'status', 'ready', 'updated', now)
      redis.call('ZADD', DUE, 'LT', now + 1000, head)
      return 'awaited'
    end
    take()
    return now
  end

  if tonumber(stored_format) > tonumber(newest_format) then
    -- Or it would stay first among the due, and keep this release's tasks from being found.
    if (tonumber(redis.call('ZSCORE', DUE, id)) or math.huge) <= now then
      redis.call('ZADD', DUE, now + 5000, id)
    end
    return 'newer'
  end
  if fingerprint and fingerprint ~= stored_fingerprint then return 'conflict' end
  if not UNFINISHED[status] then return 'finished' end
  if status == 'queued' then
    local taker = taker_of(id, gate)
    return taker and redis.call('HGET', task_key(taker), 'status') ~= 'waiting' and 'busy' or 'parked'
  end
  if status == 'running' and holder ~= token then return 'busy' end
  -- A worker may call a task back from an outage before its time.
  local is_in_outage = (tonumber(redis.call('ZSCORE', OUTAGE, id)) or 0) > 0
  if status == 'waiting' and (fingerprint or not is_in_outage) then
    local wakes_at = redis.call('ZSCORE', DUE, id)
    if not wakes_at or tonumber(wakes_at) > now then return 'parked' end
  end
  -- A task that is to be cancelled does no more work, so it need not wait for its key.
  if stepped_out and cancel_requested(id) == 0 then
    local at_head = join_queue(id, gate)
    redis.call('HDEL', task, 'stepped_out')
    if not at_head then return 'parked' end
  end
  take()
  if not is_in_outage then
    redis.call('HDEL', task, 'reason')
    redis.call('ZREM', OUTAGE, id) -- Or those that queue behind it would count as parked in turn.
  end
  redis.call('ZREM', DUE, id)
  return {
    redis.call('HGETALL', task),
    redis.call('LRANGE', journal_key(id), 0, -1),
    redis.call('HGETALL', signals_key(id)),
  }
end)
