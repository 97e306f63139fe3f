-- Returns the milliseconds until there is room, and whether Retry-After is the cause.
local call, unsettled_ms, user = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local held = math.max(redis.call('PTTL', prefix .. 'hold:'), redis.call('PTTL', prefix .. 'hold:' .. user))
if held > 0 then return {held, 1} end

local function wait_for_room(key, member, limit, length)
  for _, old in ipairs(redis.call('ZRANGEBYSCORE', key, 0, '(' .. string.format('%d', now - length))) do
    drop(key, old)
  end
  if redis.call('ZSCORE', key, member) then return 0 end
  local excess = tonumber(redis.call('GET', key .. ':sum') or 0) + cost_of(member) - limit
  -- A call that is larger than the whole quota goes once the window is empty.
  local wait, rank = 0, 0
  while excess > 0 do
    local oldest = redis.call('ZRANGE', key, rank, rank, 'WITHSCORES')
    if #oldest == 0 then break end
    -- One that is not settled yet may be so at any moment.
    wait = math.min(oldest[2], now) + length + 1 - now
    excess, rank = excess - cost_of(oldest[1]), rank + 1
  end
  return wait
end

local wait = 0
for i = 4, #ARGV, 4 do
  local member = call .. ':' .. ARGV[i + 3]
  wait = math.max(wait, wait_for_room(prefix .. ARGV[i], member, tonumber(ARGV[i + 1]), ARGV[i + 2]))
end
if wait > 0 then return {wait, 0} end
for i = 4, #ARGV, 4 do
  put(prefix .. ARGV[i], call .. ':' .. ARGV[i + 3], now + unsettled_ms, ARGV[i + 2] + unsettled_ms + 1)
end
return {0, 0}
