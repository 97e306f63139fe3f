-- Keeps queued tasks from being cancelled while their events join this one. All or none.
local id, token, taking = unpack(ARGV, 1, 3)
if not owns(id, token) then return -1 end
for i = 4, #ARGV do
  local status = redis.call('HGET', task_key(ARGV[i]), 'status')
  if status and status ~= 'queued' or not status and find_marker(ARGV[i]) then return 0 end
end
redis.call('HSET', task_key(id), 'taking', taking)
return 1
