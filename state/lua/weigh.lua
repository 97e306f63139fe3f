-- About how many bytes the unfinished tasks take, judging by a few of them.
local sample, bytes = redis.call('ZRANDMEMBER', OPEN, 5), 0
for _, id in ipairs(sample) do
  bytes = bytes + 1000
  for _, entry in ipairs(redis.call('LRANGE', journal_key(id), 0, -1)) do bytes = bytes + #entry end
end
return bytes / math.max(#sample, 1) * redis.call('ZCARD', OPEN)
