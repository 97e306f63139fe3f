-- A task that lets its key go while it waits is in no queue, so the newest open ones are searched.
local gate = ARGV[1]
local found = redis.call('LRANGE', queue_key(gate), 0, -1)
for _, id in ipairs(redis.call('ZREVRANGE', OPEN, 0, 4999)) do
  if redis.call('HGET', task_key(id), 'gate') == gate then found[#found + 1] = id end
end
return found
