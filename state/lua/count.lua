local running = 0
for _, worker in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do
  running = running + redis.call('HLEN', held_key(worker))
end
local oldest = redis.call('ZRANGE', OPEN, 0, 0, 'WITHSCORES')[2]
return {
  oldest and now - oldest or 0,
  redis.call('ZCARD', OPEN),
  running,
  redis.call('ZCOUNT', DUE, 0, now),
  redis.call('ZCARD', ASKING),
  redis.call('ZCOUNT', OUTAGE, 1, '+inf'),
  redis.call('ZCOUNT', DONE, now - 60000, '+inf'),
  redis.call('ZCARD', DONE),
  redis.call('ZCARD', DONE .. ':failed'),
  redis.call('ZCARD', DONE .. ':insufficient_information'),
}
