-- Ends a recovery. Whoever held a task held it in a history that is gone.
for _, worker in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do
  for _, id in ipairs(redis.call('HKEYS', held_key(worker))) do
    disown(id, worker)
    make_ready(id)
  end
end
redis.call('HSET', bucket .. 'epoch', 'number', ARGV[1])
redis.call('HDEL', bucket .. 'epoch', 'lost')
