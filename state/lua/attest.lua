local worker, epoch, count, next_count = unpack(ARGV)
local current = is_intact(worker, epoch, count)
if current and next_count then
  if redis.call('ZADD', bucket .. 'witness', 'GT', next_count, worker) == 1 then
    redis.call('ZREMRANGEBYRANK', bucket .. 'witness', 0, -1001)
  end
end
return current
