local id, last_entry = unpack(ARGV)
local snapshot = redis.call('HGETALL', task_key(id))
-- Redis may have evicted a finished task's journal, and kept its snapshot.
if #snapshot == 0 or redis.call('EXISTS', journal_key(id)) == 0 then
  local marker = find_marker(id)
  if marker or #snapshot == 0 then return marker and marker.text end
end
return {
  snapshot,
  redis.call('LRANGE', journal_key(id), 0, last_entry),
  redis.call('HGETALL', signals_key(id)),
}
