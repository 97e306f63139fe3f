local id, last_entry = unpack(ARGV)
return {
  redis.call('HGETALL', task_key(id)),
  redis.call('LRANGE', journal_key(id), 0, last_entry),
  redis.call('HGETALL', signals_key(id)),
}
