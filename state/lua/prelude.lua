-- Precedes every script that works on a bucket. KEYS[1] is the prefix of the bucket's keys.
-- It never exists, so while Cluster moves the slot, scripts are told to try again instead of
-- seeing half of the bucket. Redis has no rollback: check first, write last.
local bucket, OPEN, DUE, DONE, LEASES, ASKING, SLICES
-- The tasks that a service's trouble has put here. The score is 0 for a back-off or a task that is
-- queued behind one of them, and otherwise the time at which the task last met an outage.
local OUTAGE

local function enter(prefix)
  bucket, OPEN, DUE, DONE = prefix, prefix .. 'open', prefix .. 'due', prefix .. 'done'
  LEASES, ASKING = prefix .. 'leases', prefix .. 'asking'
  SLICES, OUTAGE = prefix .. 'slices', prefix .. 'outage'
end
enter(KEYS[1])

local UNFINISHED = {queued = true, ready = true, running = true, waiting = true}

-- What is the same for all tasks of a bucket is done once, however many calls a script serves.
local done = {}
local function is_first(what, key)
  local was_done = done[what .. key]
  done[what .. key] = true
  return not was_done
end

local function task_key(id) return bucket .. 't:' .. id end
local function journal_key(id) return bucket .. 'j:' .. id end
local function signals_key(id) return bucket .. 's:' .. id end
local function queue_key(gate) return bucket .. 'q:' .. gate end
local function held_key(worker) return bucket .. 'w:' .. worker end

local function owns(id, token)
  return redis.call('HGET', task_key(id), 'token') == token
end

local function cancel_requested(id)
  return redis.call('HEXISTS', signals_key(id), 'cancel')
end

local function make_ready(id)
  redis.call('HSET', task_key(id), 'status', 'ready', 'updated', now)
  redis.call('ZADD', DUE, now, id)
end

local function disown(id, worker)
  redis.call('HDEL', task_key(id), 'owner', 'token', 'alone')
  redis.call('HDEL', held_key(worker), id)
end

-- The head of a key's queue is the only task of that key that may run.
local function join_queue(id, gate)
  if gate == '' or redis.call('RPUSH', queue_key(gate), id) == 1 then return true end
  redis.call('HSET', task_key(id), 'status', 'queued', 'updated', now)
  redis.call('ZREM', DUE, id)
  return false
end

-- Returns the task that became the head, or false.
local function leave_queue(id, gate)
  if gate == '' then return false end
  local head, second = unpack(redis.call('LRANGE', queue_key(gate), '0', '1'))
  redis.call('LREM', queue_key(gate), '1', id)
  local successor = head == id and second or false
  if successor then make_ready(successor) end
  return successor
end
