-- Stores an unfinished task with a given journal, and queues it under its key.
-- The arguments of `create` begin with the format, and the entries follow them.
local id, generation, overrule, format, label, sealed_position, _, gate = unpack(ARGV, 1, 8)
local LAST_BEFORE_ENTRIES = 11
if is_outdated(label) then return -1 end
local task, journal = task_key(id), journal_key(id)
local status, current, owner = unpack(redis.call('HMGET', task, 'status', 'generation', 'owner'))

local function replace_journal()
  redis.call('DEL', journal)
  for i = LAST_BEFORE_ENTRIES + 1, #ARGV do redis.call('RPUSH', journal, ARGV[i]) end
end

local function position(of)
  local event = redis.call('HGET', task_key(of), 'position')
    or redis.call('LINDEX', journal_key(of), 0) or ''
  local partition, offset = string.match(
    event, '"record":{("topic":"[^"]*","partition":%d+),"offset":(%d+)')
  return partition, tonumber(offset)
end

-- Later events can have reached Redis before the loss was noticed. The task goes ahead of the
-- first that has journaled nothing and is not being cancelled.
local function pass_later_events()
  local queue, passed = queue_key(gate), nil
  local partition, offset = position(id)
  for index = -2, -redis.call('LLEN', queue), -1 do
    local other = redis.call('LINDEX', queue, index)
    local its_partition, its_offset = position(other)
    if partition and its_partition == partition then
      if its_offset < offset then
        -- A retry is queued by the time of the retry, so later events can be ahead of it.
        if redis.call('HGET', task_key(other), 'generation') == '1' then break end
      elseif redis.call('LLEN', journal_key(other)) == 1 and cancel_requested(other) == 0 then
        passed = other
      end
    end
  end
  if not passed then return end
  redis.call('RPOP', queue)
  redis.call('LINSERT', queue, 'BEFORE', passed, id)
  if redis.call('LINDEX', queue, 0) ~= id then return end
  local its_owner = redis.call('HGET', task_key(passed), 'owner')
  if its_owner then disown(passed, its_owner) end
  redis.call('HSET', task_key(passed), 'status', 'queued')
  redis.call('ZREM', DUE, passed)
  make_ready(id)
end

if UNFINISHED[status] then
  if overrule == '0' then return 0 end
  if #ARGV - LAST_BEFORE_ENTRIES <= redis.call('LLEN', journal) then
    -- Redis may have evicted its timer.
    if status == 'waiting' and not redis.call('ZSCORE', DUE, id) then make_ready(id) end
    return 0
  end
  replace_journal()
  redis.call('HSET', task, 'generation', generation, 'format', format, 'subject', label)
  redis.call('HDEL', task, 'reason', 'requests') -- They may have another seal.
  if sealed_position ~= '' then redis.call('HSET', task, 'position', sealed_position) end
  hold(bucket, label, 't:' .. id, 'inf')
  if owner then disown(id, owner) end
  if status ~= 'queued' then make_ready(id) end
  return 1
end

local marker = find_marker(id)
if (tonumber(current) or marker and marker.generation or 0) >= tonumber(generation) then return 0 end
forget_ending(id)
redis.call('DEL', task)
replace_journal()
if create(id, generation, unpack(ARGV, 4, LAST_BEFORE_ENTRIES)) then
  make_ready(id)
elseif overrule == '1' then
  pass_later_events()
end
return 1
