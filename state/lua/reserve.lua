-- Keeps queued tasks from being cancelled while their events join this one. All or none.
local id, token, taking = unpack(ARGV, 1, 3)
if not owns(id, token) then return -1 end
for i = 4, #ARGV do
  if redis.call('HGET', task_key(ARGV[i]), 'status') ~= 'queued' then return 0 end
end
redis.call('HSET', task_key(id), 'taking', taking)
return 1
