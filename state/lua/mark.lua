-- Notes that a task has ended, as the topics say. Redis still has it if it has just joined
-- another task, or if Redis is an older copy.
-- For each call:
enter(KEYS[1])
local id, fingerprint, gate, status, generation, archive, ended, window_ms = unpack(ARGV)
local task, marker = task_key(id), find_marker(id)
local stored, current, owner = unpack(redis.call('HMGET', task, 'status', 'generation', 'owner'))
current = tonumber(current) or marker and marker.generation or 0
if current > tonumber(generation) then return end
if stored and not UNFINISHED[stored] and current == tonumber(generation) then return end

forget_ending(id)
if UNFINISHED[stored] then
  if owner then disown(id, owner) end
  for _, index in ipairs({OPEN, DUE, ASKING, OUTAGE}) do redis.call('ZREM', index, id) end
  local its_gate, trace = unpack(redis.call('HMGET', task, 'gate', 'trace'))
  leave_queue(id, its_gate)
  if trace then redis.call('PEXPIRE', bucket .. 'r:' .. trace, window_ms) end
end
hold(bucket, redis.call('HGET', task, 'subject'), 't:' .. id, now)
redis.call('DEL', task, journal_key(id), signals_key(id))
if ended + window_ms > now then
  put_marker(id, fingerprint, gate, status, generation, archive, ended, window_ms)
end
