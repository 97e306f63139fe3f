-- Leaves only the marker of a finished task.
local id = ARGV[1]
local status = redis.call('HGET', task_key(id), 'status')
if UNFINISHED[status] then return end
redis.call('ZREM', DONE, id)
redis.call('ZREM', DONE .. ':' .. (status or ''), id)
redis.call('DEL', task_key(id), journal_key(id), signals_key(id))
