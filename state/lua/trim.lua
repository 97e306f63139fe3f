-- Forgets the oldest finished tasks but for their markers. Their journals are on Kafka.
local oldest = redis.call('ZRANGE', DONE, 0, ARGV[1] - 1)
for _, id in ipairs(oldest) do
  local status = redis.call('HGET', task_key(id), 'status')
  redis.call('ZREM', DONE, id)
  if status and not UNFINISHED[status] then
    redis.call('ZREM', DONE .. ':' .. status, id)
    redis.call('DEL', task_key(id), journal_key(id))
  end
end
return #oldest
