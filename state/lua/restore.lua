-- Stores an unfinished task with a given journal, at the end of its key's queue.
local id, format, generation, overrule, fingerprint, gate, event_id, key, trace = unpack(ARGV, 1, 9)
local task, journal = task_key(id), journal_key(id)
local status, current, owner = unpack(redis.call('HMGET', task, 'status', 'generation', 'owner'))

local function replace_journal()
  redis.call('DEL', journal)
  for i = 10, #ARGV do redis.call('RPUSH', journal, ARGV[i]) end
end

if UNFINISHED[status] then
  if overrule == '0' or #ARGV - 9 <= redis.call('LLEN', journal) then return 0 end
  replace_journal()
  redis.call('HSET', task, 'generation', generation)
  if owner then disown(id, owner) end
  if status ~= 'queued' then make_ready(id) end
  return 1
end

local marker = find_marker(id)
if (tonumber(current) or marker and marker.generation or 0) >= tonumber(generation) then return 0 end
forget_ending(id)
redis.call('DEL', task)
replace_journal()
if create(id, format, generation, fingerprint, gate, event_id, key, trace) then make_ready(id) end
return 1
