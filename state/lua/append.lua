local id, token, index, entry, step, usage = unpack(ARGV)
local task = task_key(id)
local holder, crashes, reason = unpack(redis.call('HMGET', task, 'token', 'crashes', 'reason'))
if holder ~= token then return -1 end

local length = redis.call('LLEN', journal_key(id))
-- A shorter journal than its owner knows was rolled back; the owner must read it again.
if length < tonumber(index) then return -1 end
if length == tonumber(index) then redis.call('RPUSH', journal_key(id), entry) end

if step == '' then
  redis.call('HSET', task, 'updated', now, 'usage', usage)
else
  redis.call('HSET', task, 'updated', now, 'usage', usage, 'step', step)
  if crashes or reason then redis.call('HDEL', task, 'crashes', 'strikes', 'alone', 'reason') end
end
return cancel_requested(id)
