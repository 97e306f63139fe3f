local key, ms = prefix .. 'hold:' .. ARGV[1], tonumber(ARGV[2])
if redis.call('PTTL', key) < ms then redis.call('SET', key, 1, 'PX', ms) end
