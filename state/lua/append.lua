-- Runs for every step, so it does without the prelude. KEYS are the task's own.
-- For each call:
local task, journal, signals = KEYS[1], KEYS[2], KEYS[3]
local token, index, entry, step, usage = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local holder, crashes, reason = unpack(redis.call('HMGET', task, 'token', 'crashes', 'reason'))
if holder ~= token then return -1 end

local length = redis.call('RPUSH', journal, entry) - 1
if length ~= index then
  redis.call('RPOP', journal)
  -- A shorter journal than its owner knows was rolled back; the owner must read it again.
  if length < index then return -1 end
elseif KEYS[4] then
  store_memory(KEYS[4], true, unpack(ARGV, 6, 11))
end

if step == '' then
  redis.call('HSET', task, 'updated', NOW, 'usage', usage)
else
  redis.call('HSET', task, 'updated', NOW, 'usage', usage, 'step', step)
  if crashes or reason then
    redis.call('HDEL', task, 'crashes', 'strikes', 'alone', 'reason')
    local bucket, id = string.match(task, '^(.*)t:(%x+)$')
    redis.call('ZREM', bucket .. 'outage', id)
  end
end
return redis.call('HEXISTS', signals, 'cancel')
