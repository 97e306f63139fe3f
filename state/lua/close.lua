-- For each call:
enter(KEYS[1])
local id, token, worker, status, reason, keep_ms, window_ms, archive = unpack(ARGV, 1, 8)
local task = task_key(id)

return witnessed(ARGV, function()
  local holder, fingerprint, gate, generation, trace, label, requests = unpack(redis.call(
    'HMGET', task, 'token', 'fingerprint', 'gate', 'generation', 'trace', 'subject', 'requests'))
  if holder ~= token then return false end

  redis.call('HSET', task, 'status', status, 'reason', reason, 'updated', NOW)
  redis.call('HDEL', task, 'stalls_after', 'requests', 'stepped_out', 'owner', 'token', 'alone')
  redis.call('HDEL', held_key(worker), id)
  redis.call('ZREM', OPEN, id)
  if requests then redis.call('ZREM', ASKING, id) end
  redis.call('ZREM', OUTAGE, id)
  redis.call('DEL', signals_key(id))
  redis.call('PEXPIRE', task, keep_ms)
  redis.call('PEXPIRE', journal_key(id), keep_ms)
  if trace then redis.call('PEXPIRE', bucket .. 'r:' .. trace, window_ms) end
  hold(bucket, label, 't:' .. id, now + keep_ms)
  put_marker(id, fingerprint, gate, status, generation, archive, now, window_ms)
  add_costs(ARGV, 9)

  if keep_ms ~= '0' then
    for _, index in ipairs({DONE, status ~= 'completed' and DONE .. ':' .. status or nil}) do
      redis.call('ZADD', index, NOW, id)
      if is_first('trim', index) then
        redis.call('ZREMRANGEBYSCORE', index, 0, now - keep_ms)
        redis.call('PEXPIRE', index, keep_ms)
      end
    end
  end
  return leave_queue(id, gate)
end)
