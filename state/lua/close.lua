local id, token, worker, status, reason, keep_journal_ms, deduplicate_ms = unpack(ARGV)
if not owns(id, token) then return false end

local task = task_key(id)
redis.call('HSET', task, 'status', status, 'reason', reason, 'updated', now)
redis.call('HDEL', task, 'stalls_after', 'requests', 'stepped_out')
disown(id, worker)
redis.call('ZREM', OPEN, id)
redis.call('ZREM', ASKING, id)
redis.call('DEL', signals_key(id))
redis.call('PEXPIRE', task, deduplicate_ms)
redis.call('PEXPIRE', journal_key(id), keep_journal_ms)

redis.call('ZREMRANGEBYSCORE', DONE, 0, now - deduplicate_ms)
redis.call('ZADD', DONE, now, id)
redis.call('PEXPIRE', DONE, deduplicate_ms)
return leave_queue(id, redis.call('HGET', task, 'gate'))
