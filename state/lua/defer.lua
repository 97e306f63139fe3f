-- Spaces the wake-ups of deferred calls at the quota's pace. Returns this one's delay.
local key, after_ms, spacing_ms = prefix .. 'deferred:' .. ARGV[1], ARGV[2], ARGV[3]
local at = math.max(tonumber(redis.call('GET', key) or 0) + spacing_ms, now + after_ms)
redis.call('SET', key, string.format('%.3f', at), 'PXAT', math.ceil(at + spacing_ms))
return at - now
