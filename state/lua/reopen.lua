-- Ends a recovery. Whoever held a task held it in a history that is gone.
local number, recoverer = unpack(ARGV)
local current, lost = unpack(redis.call('HMGET', bucket .. 'epoch', 'number', 'lost'))
if lost ~= recoverer then return current == number end
for _, worker in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do
  for _, id in ipairs(redis.call('HKEYS', held_key(worker))) do
    disown(id, worker)
    make_ready(id)
  end
end
redis.call('HSET', bucket .. 'epoch', 'number', number)
redis.call('HDEL', bucket .. 'epoch', 'lost')
return true
