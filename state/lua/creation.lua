-- Whether the subject has been erased since the sender last looked.
local function is_outdated(label)
  local subject, life = string.match(label, '^(%w+):(%d+)')
  return (tonumber(redis.call('GET', bucket .. 'erased:' .. subject)) or 0) > tonumber(life)
end

-- Stores a task's snapshot. Returns whether it is at the head of its key's queue.
local function create(id, generation, format, label, position, fingerprint, gate, event_id, key, trace)
  redis.call('HSET', task_key(id), 'format', format, 'fingerprint', fingerprint, 'gate', gate,
    'event_id', event_id, 'key', key, 'generation', generation, 'created', NOW, 'subject', label)
  hold(bucket, label, 't:' .. id, 'inf')
  if position ~= '' then redis.call('HSET', task_key(id), 'position', position) end
  if trace ~= '' then
    redis.call('HSET', task_key(id), 'trace', trace)
    redis.call('SADD', bucket .. 'r:' .. trace, id)
    redis.call('PERSIST', bucket .. 'r:' .. trace)
  end
  redis.call('ZADD', OPEN, NOW, id)
  return join_queue(id, gate)
end
