local id, last_entry = unpack(ARGV)
local snapshot = redis.call('HGETALL', task_key(id))
if #snapshot == 0 then return (find_marker(id) or {}).text end
return {
  snapshot,
  redis.call('LRANGE', journal_key(id), 0, last_entry),
  redis.call('HGETALL', signals_key(id)),
}
