local id, name, payload = unpack(ARGV)
local status, gate = unpack(redis.call('HMGET', task_key(id), 'status', 'gate'))
if not UNFINISHED[status] then return false end

redis.call('HSETNX', signals_key(id), name, payload)
if status == 'queued' and name == 'cancel' then
  leave_queue(id, gate)
  redis.call('HSET', task_key(id), 'stepped_out', 1)
  make_ready(id)
elseif status == 'waiting' then
  make_ready(id)
end
return redis.call('HGET', signals_key(id), name)
