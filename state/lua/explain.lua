local id, token, reason, alone, requests = unpack(ARGV)
if not owns(id, token) then return -1 end

redis.call('HSET', task_key(id), 'reason', reason, 'alone', alone, 'requests', requests)
if requests == '' then
  redis.call('ZREM', ASKING, id)
else
  redis.call('ZADD', ASKING, 'NX', now, id)
end
return cancel_requested(id)
