local findings, tasks = KEYS[1], KEYS[2]
local now, task, trace, max_findings, max_tasks, keep_ms = unpack(ARGV, 1, 6)
for i = 7, #ARGV do
  local finding = ARGV[i]
  if redis.call('HEXISTS', findings, 'count ' .. finding) == 1
    or redis.call('HLEN', findings) < 3 * max_findings then
    redis.call('HINCRBY', findings, 'count ' .. finding, 1)
    redis.call('HSETNX', findings, 'first ' .. finding, now)
    redis.call('HSET', findings, 'last ' .. finding, now .. ' ' .. task .. ' ' .. trace)
  end
end
redis.call('ZADD', tasks, 'NX', now, task)
redis.call('ZREMRANGEBYRANK', tasks, 0, -max_tasks - 1)
redis.call('PEXPIRE', findings, keep_ms)
redis.call('PEXPIRE', tasks, keep_ms)
