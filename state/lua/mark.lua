-- Notes that tasks have ended, as the topics say. Redis still has one if it has just joined
-- another task, or if Redis is an older copy.
local function mark(window_ms, id, gate, fingerprint, status, generation, archive, ended)
  local task, marker = task_key(id), find_marker(id)
  local stored, current, owner, label, its_gate, trace = unpack(
    redis.call('HMGET', task, 'status', 'generation', 'owner', 'subject', 'gate', 'trace'))
  current = tonumber(current) or marker and marker.generation or 0
  if current > tonumber(generation) then return end
  if stored and not UNFINISHED[stored] and current == tonumber(generation) then return end

  if stored or marker then forget_ending(id) end
  if UNFINISHED[stored] then
    if owner then disown(id, owner) end
    for _, index in ipairs({OPEN, DUE, ASKING, OUTAGE}) do redis.call('ZREM', index, id) end
    leave_queue(id, its_gate)
    if trace then redis.call('PEXPIRE', bucket .. 'r:' .. trace, window_ms) end
  end
  hold(bucket, label, 't:' .. id, now)
  redis.call('DEL', task, journal_key(id), signals_key(id))
  if ended + window_ms > now then
    put_marker(id, fingerprint, gate, status, generation, archive, ended, window_ms)
  end
end

-- For each call:
enter(KEYS[1])
for at = 2, #ARGV, 7 do mark(ARGV[1], unpack(ARGV, at, at + 6)) end
