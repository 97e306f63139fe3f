-- The fields of a tool's first reply are its baseline, with the time 0.
local fields, now, limit = KEYS[1], ARGV[1], tonumber(ARGV[2])
if redis.call('EXISTS', fields) == 0 then now = 0 end
for i = 3, #ARGV do
  if redis.call('HLEN', fields) < limit then redis.call('HSETNX', fields, ARGV[i], now) end
end
