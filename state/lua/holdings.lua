-- A subject's holdings say what erasing it must find: see state/redis/holdings.py.
-- Each has the time until which it is there, or 'inf'.
local function hold(prefix, label, what, at)
  local subject, life = string.match(label or '', '^([uk]%x+):(%d+)')
  if not subject then return end
  local key, member = prefix .. 'u:' .. subject, life .. ':' .. what
  redis.call('ZADD', key, at, member)
  if at == 'inf' then return redis.call('PERSIST', key) end
  local longest = redis.call('ZRANGE', key, '-2', '-1', 'WITHSCORES')
  if longest[#longest] ~= 'inf' then redis.call('PEXPIREAT', key, longest[#longest]) end
  if #longest > 2 then redis.call('ZREMRANGEBYSCORE', key, '0', NOW) end
end
