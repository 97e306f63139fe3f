-- A call has been answered: it has arrived by now, and its true cost is known.
local call, arrival_ms = ARGV[1], ARGV[2]
for i = 3, #ARGV, 4 do
  local key, member = prefix .. ARGV[i], call .. ':' .. ARGV[i + 2]
  local at = redis.call('ZSCORE', key, member)
  if at then
    drop(key, member)
    put(key, call .. ':' .. ARGV[i + 3], math.min(at, now), ARGV[i + 1] + arrival_ms + 1)
  end
end
