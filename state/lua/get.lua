drop_if_over(KEYS[1])
return ARGV[1] and redis.call('HGET', KEYS[1], ARGV[1]) or not ARGV[1] and redis.call('GET', KEYS[1])
