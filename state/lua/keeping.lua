-- A Redis with a volatile-* policy evicts keys that have a TTL. There, what guards a write gets
-- none, and its end is noted beside it. state/redis/batching.py sets the next line.
local EVICTS = false

local function keep_until(key, at)
  if EVICTS then
    redis.call('PERSIST', key)
    redis.call('SET', key .. ':until', string.format('%d', at))
  else
    redis.call('PEXPIREAT', key, string.format('%d', at))
    redis.call('DEL', key .. ':until')
  end
end

-- Returns the noted end, if the key has one that is still to come.
local function drop_if_over(key)
  local at = tonumber(redis.call('GET', key .. ':until'))
  if not at or at > now then return at end
  redis.call('UNLINK', key, key .. ':until')
end
