-- Stores a task's snapshot. Returns whether it is at the head of its key's queue.
local function create(id, format, generation, fingerprint, gate, event_id, key, trace)
  redis.call('HSET', task_key(id), 'format', format, 'fingerprint', fingerprint, 'gate', gate,
    'event_id', event_id, 'key', key, 'generation', generation, 'created', now)
  if trace ~= '' then
    redis.call('HSET', task_key(id), 'trace', trace)
    redis.call('SADD', bucket .. 'r:' .. trace, id)
    redis.call('PERSIST', bucket .. 'r:' .. trace)
  end
  redis.call('ZADD', OPEN, now, id)
  return join_queue(id, gate)
end
