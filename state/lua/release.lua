local id, token, worker, after_ms, reason, signals_seen, hold_key, trouble = unpack(ARGV)
if not owns(id, token) then return false end

local task = task_key(id)
redis.call('HSET', task, 'status', 'waiting', 'reason', reason, 'updated', now)
disown(id, worker)
if trouble ~= '' then
  redis.call('ZADD', OUTAGE, trouble == 'outage' and now or 0, id)
elseif after_ms ~= '0' then
  -- Those behind it now wait for this task, and no longer for a service.
  local queue = queue_key(redis.call('HGET', task, 'gate'))
  if redis.call('ZSCORE', OUTAGE, redis.call('LINDEX', queue, -1) or '') then
    for _, other in ipairs(redis.call('LRANGE', queue, 1, -1)) do redis.call('ZREM', OUTAGE, other) end
  end
  redis.call('ZREM', OUTAGE, id)
end
if after_ms == '0' or redis.call('HLEN', signals_key(id)) > tonumber(signals_seen) then
  make_ready(id)
  return false
end

-- Reaching a wait is progress too: the task did not bring its worker down.
redis.call('HDEL', task, 'crashes', 'strikes')
if after_ms ~= '' then redis.call('ZADD', DUE, now + after_ms, id) end
if hold_key == '1' then return false end
redis.call('HSET', task, 'stepped_out', 1)
return leave_queue(id, redis.call('HGET', task, 'gate'))
