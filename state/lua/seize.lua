-- Takes an unfinished task from whoever has it, for an erasure. No timer wakes it after that.
local id, token = unpack(ARGV)
local status, owner = unpack(redis.call('HMGET', task_key(id), 'status', 'owner'))
if not UNFINISHED[status] then return false end
if owner then disown(id, owner) end
redis.call('HSET', task_key(id), 'status', 'waiting', 'token', token, 'updated', now)
redis.call('ZREM', DUE, id)
return true
