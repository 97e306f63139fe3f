-- Returns when Redis last evicted a key that may have been ours, unless it was rebuilt since.
-- This key can be evicted too, so each worker also says what it has seen.
local count, evicts_any, seen_at = tonumber(ARGV[1]), ARGV[2] == '1', tonumber(ARGV[3])
local known, at, rebuilt_at = unpack(redis.call('HMGET', KEYS[1], 'count', 'at', 'rebuilt_at'))
local latest = evicts_any and known and count > tonumber(known) and now or tonumber(at) or 0
latest = math.max(latest, seen_at)
if (evicts_any or known or latest > 0) and (tonumber(known) ~= count or tonumber(at) ~= latest) then
  redis.call('HSET', KEYS[1], 'count', count, 'at', latest)
end
return latest > (tonumber(rebuilt_at) or 0) and latest or 0
