-- Replaces a subject's record if it is still `old`. Returns what it is afterwards.
local subjects, erasures = unpack(KEYS)
local subject, old, new, erased_at = unpack(ARGV)
local current = redis.call('HGET', subjects, subject) or ''
if current ~= old and current ~= new then return current end

if new == '' then
  redis.call('HDEL', subjects, subject)
else
  redis.call('HSET', subjects, subject, new)
end
if erased_at ~= '0' then
  -- Processes read on from the last score that they saw, so scores only rise.
  local last = tonumber(redis.call('ZRANGE', erasures, -1, -1, 'WITHSCORES')[2]) or 0
  redis.call('ZADD', erasures, 'NX', math.max(now, last + 1), subject .. ':' .. erased_at)
end
return new
