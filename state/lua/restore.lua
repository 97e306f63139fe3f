-- Stores an unfinished task with a given journal. Returns whether that changed anything, and
-- whether the task is in its key's queue. It joins the end, except in a rebuild.
local id, format, generation, rebuilding, after = unpack(ARGV, 1, 5)
local fingerprint, gate, event_id, key, trace = unpack(ARGV, 6, 10)
local task, journal, queue = task_key(id), journal_key(id), queue_key(gate)
local status, current, owner, stepped_out = unpack(
  redis.call('HMGET', task, 'status', 'generation', 'owner', 'stepped_out'))

local function replace_journal()
  redis.call('DEL', journal)
  for i = 11, #ARGV do redis.call('RPUSH', journal, ARGV[i]) end
end

-- Later events can have reached Redis before the loss was noticed.
local function move_to_its_place()
  if redis.call('LINDEX', queue, -2) == after then return end
  redis.call('RPOP', queue)
  if redis.call('LINSERT', queue, 'AFTER', after, id) > 0 then return end
  local head = redis.call('LINDEX', queue, 0)
  local its_owner = redis.call('HGET', task_key(head), 'owner')
  if its_owner then disown(head, its_owner) end
  redis.call('HSET', task_key(head), 'status', 'queued')
  redis.call('ZREM', DUE, head)
  redis.call('LPUSH', queue, id)
  make_ready(id)
end

if UNFINISHED[status] then
  if rebuilding == '0' or #ARGV - 10 <= redis.call('LLEN', journal) then
    return {false, not stepped_out}
  end
  replace_journal()
  redis.call('HSET', task, 'generation', generation)
  if owner then disown(id, owner) end
  if status ~= 'queued' then make_ready(id) end
  return {true, not stepped_out}
end

local marker = find_marker(id)
if (tonumber(current) or marker and marker.generation or 0) >= tonumber(generation) then
  return {false, false}
end
forget_ending(id)
redis.call('DEL', task)
replace_journal()
if create(id, format, generation, fingerprint, gate, event_id, key, trace) then
  make_ready(id)
elseif rebuilding == '1' then
  move_to_its_place()
end
return {true, true}
