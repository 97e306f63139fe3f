local id, name, payload = unpack(ARGV)
local status, gate = unpack(redis.call('HMGET', task_key(id), 'status', 'gate'))
if not UNFINISHED[status] then return false end
if status == 'queued' and taker_of(id, gate) then return false end

redis.call('HSETNX', signals_key(id), name, payload)
if status == 'queued' and name == 'cancel' then
  leave_queue(id, gate)
  redis.call('HSET', task_key(id), 'stepped_out', 1)
  make_ready(id)
elseif status == 'waiting' then
  local is_report = string.sub(name, 1, 6) == 'child:'
  if is_report and redis.call('HINCRBY', task_key(id), 'children', -1) > 0 then
    wake_soon(id)
  else
    make_ready(id)
  end
end
return redis.call('HGET', signals_key(id), name)
