-- Whether the bucket still has the count that a worker once stored; see state/redis/loss_detection.py.
-- A recovery begins a later epoch, in which the counts of earlier ones no longer matter.
local function is_intact(worker, epoch, count)
  local lost, current = unpack(redis.call('HMGET', bucket .. 'epoch', 'lost', 'number'))
  current, epoch, count = tonumber(current) or 0, tonumber(epoch), tonumber(count)
  if lost then return false end
  local stored = tonumber(redis.call('ZSCORE', bucket .. 'witness', worker)) or 0
  if current > epoch or (current == epoch and stored >= count) then return current, stored end
  redis.call('HSET', bucket .. 'epoch', 'lost', now)
  return false
end
