-- Returns a shared value, and when it ends. That is 0 if it never does.
local at = drop_if_over(KEYS[1]) or math.max(redis.call('PEXPIRETIME', KEYS[1]), 0)
return {redis.call('GET', KEYS[1]), at}
