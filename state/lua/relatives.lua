-- The tasks behind this one in its key's queue that have not begun, and so could join it.
local function newcomers(id, most, passed)
  local found, queue = {}, queue_key(redis.call('HGET', task_key(id), 'gate') or '')
  if redis.call('LINDEX', queue, 0) ~= id then return found end
  local index, other = 1, redis.call('LINDEX', queue, 1)
  while other and #found < most do
    if not passed[other] and redis.call('LLEN', journal_key(other)) == 1 then
      found[#found + 1] = other
    end
    index = index + 1
    other = redis.call('LINDEX', queue, index)
  end
  return found
end

-- Returns the head of a queued task's key, if that is taking the task's event.
local function taker_of(id, gate)
  local head = redis.call('LINDEX', queue_key(gate), 0)
  local taking = head and redis.call('HGET', task_key(head), 'taking')
  return taking and string.find(taking, id, 1, true) and head
end

-- Each wake replays the journal, so a parent with a long one gathers its children's reports.
local function wake_soon(id)
  redis.call('ZADD', DUE, 'LT', now + math.min(4 * redis.call('LLEN', journal_key(id)), 20000), id)
end
