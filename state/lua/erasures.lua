return {
  redis.call('HEXISTS', KEYS[1], ARGV[2]),
  redis.call('ZRANGEBYSCORE', KEYS[2], '(' .. ARGV[1], '+inf', 'WITHSCORES'),
}
