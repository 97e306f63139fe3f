local version, value, keep_ms, key, users = unpack(ARGV)
if tonumber(redis.call('HGET', KEYS[1], 'version') or 0) < tonumber(version) then
  redis.call('HSET', KEYS[1], 'version', version, 'value', value)
  keep_until(KEYS[1], now + keep_ms)
  hold_memory(KEYS[1], key, users, now + keep_ms)
end
