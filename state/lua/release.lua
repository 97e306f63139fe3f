local id, token, worker, after_ms, reason, signals_seen, hold_key = unpack(ARGV)
if not owns(id, token) then return false end

local task = task_key(id)
redis.call('HSET', task, 'status', 'waiting', 'reason', reason, 'updated', now)
disown(id, worker)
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
