-- A memory outranks one that knows of no later erasure. Among the rest, a task's own write stands,
-- and a copy does if its version is higher. `users` have changed it, and are separated by spaces.
local function store_memory(memory, is_own, version, value, keep_ms, key, users, erased)
  local stored_version, stored_erased = unpack(redis.call('HMGET', memory, 'version', 'erased'))
  local lead = erased - (stored_erased or 0)
  if lead < 0 or (lead == 0 and not is_own and version - (stored_version or 0) <= 0) then return end
  redis.call('HSET', memory, 'version', version, 'value', value, 'erased', erased)
  keep_until(memory, now + keep_ms)
  for user in string.gmatch(users, '%S+') do
    hold(string.match(memory, '^(.*)m:%x+$'), user .. ':0', 'm:' .. key, now + keep_ms)
  end
end
