-- A call has arrived by now. If it has been answered, its true cost is known too.
local call, unsettled_ms = ARGV[1], ARGV[2]
for i = 3, #ARGV, 4 do
  local key, member = prefix .. ARGV[i], call .. ':' .. ARGV[i + 2]
  local at = redis.call('ZSCORE', key, member)
  if at then
    drop(key, member)
    put(key, call .. ':' .. ARGV[i + 3], math.min(at, now), ARGV[i + 1] + unsettled_ms + 1)
  end
end
