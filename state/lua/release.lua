local id, token, worker, after_ms, reason, signals_seen, hold_key, trouble = unpack(ARGV)
local listens, children, asks_nothing = unpack(ARGV, 9)
if not owns(id, token) then return false end

local task = task_key(id)
redis.call('HSET', task, 'status', 'waiting', 'reason', reason, 'updated', now, 'listens', listens)
disown(id, worker)
if asks_nothing == '1' and redis.call('ZREM', ASKING, id) == 1 then
  redis.call('HDEL', task, 'requests')
end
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
local unseen = redis.call('HLEN', signals_key(id)) - signals_seen
local has_news = unseen > 0 and (unseen >= tonumber(children) or cancel_requested(id) == 1)
if after_ms == '0' or has_news or (listens == '1' and #newcomers(id, 1, {}) > 0) then
  make_ready(id)
  return false
end

-- Reaching a wait is progress too: the task did not bring its worker down.
redis.call('HDEL', task, 'crashes', 'strikes', 'children')
if after_ms ~= '' then redis.call('ZADD', DUE, now + after_ms, id) end
if children ~= '0' then
  redis.call('HSET', task, 'children', children - unseen)
  if unseen > 0 then wake_soon(id) end
end
if hold_key == '1' then return false end
redis.call('HSET', task, 'stepped_out', 1)
return leave_queue(id, redis.call('HGET', task, 'gate'))
