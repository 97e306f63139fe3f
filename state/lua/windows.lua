-- Precedes the scripts on sliding windows. A window is a sorted set of `CALL:COST` by the time from
-- which the call counts, and beside it the sum of those costs.
local prefix = KEYS[1]

local function cost_of(member) return tonumber(string.match(member, '%d+$')) end

local function put(key, member, at, keep_ms)
  if redis.call('ZADD', key, at, member) == 1 then
    redis.call('INCRBY', key .. ':sum', cost_of(member))
  end
  redis.call('PEXPIREAT', key, now + keep_ms)
  redis.call('PEXPIREAT', key .. ':sum', now + keep_ms)
end

local function drop(key, member)
  if redis.call('ZREM', key, member) == 1 then
    redis.call('DECRBY', key .. ':sum', cost_of(member))
  end
end
