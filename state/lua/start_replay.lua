-- Returns false if the draft has expired. Safe to repeat.
local replay, items, all, pending = unpack(KEYS)
local id, by, started_at, now, keep_ms = unpack(ARGV)
if redis.call('EXISTS', replay) == 0 then return false end
if redis.call('HSETNX', replay, 'started_at', started_at) == 1 then
  redis.call('HSET', replay, 'by', by)
  redis.call('PEXPIRE', replay, keep_ms)
  redis.call('PEXPIRE', items, keep_ms)
  redis.call('ZADD', all, now, id)
  redis.call('RPUSH', pending, id)
end
return true
