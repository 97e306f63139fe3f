local id, generation, entry = unpack(ARGV)
local task = task_key(id)
local status, current, gate = unpack(redis.call('HMGET', task, 'status', 'generation', 'gate'))
if tonumber(current) == generation + 1 then return 1 end
if current ~= generation or UNFINISHED[status] or redis.call('EXISTS', journal_key(id)) == 0 then
  return 0
end

redis.call('RPUSH', journal_key(id), entry)
redis.call('PERSIST', task)
redis.call('PERSIST', journal_key(id))
redis.call('HINCRBY', task, 'generation', 1)
redis.call('HDEL', task, 'reason', 'crashes', 'strikes')
redis.call('ZREM', DONE, id)
redis.call('ZADD', OPEN, now, id)
if join_queue(id, gate) then make_ready(id) end
return 1
