-- Does the work and raises the worker's count in one step, so that neither outlives the other.
-- The worker, its epoch, its last count and the least next one are the last four arguments.
local function witnessed(arguments, work)
  local least, count = table.remove(arguments), table.remove(arguments)
  local epoch, witness = table.remove(arguments), table.remove(arguments)
  local current, stored = is_intact(witness, epoch, count)
  local result = work(current) or false
  if not current then return {false, false, false, result} end
  local raised = math.max(stored + 1, least)
  if redis.call('ZADD', bucket .. 'witness', raised, witness) == 1 then
    redis.call('ZREMRANGEBYRANK', bucket .. 'witness', 0, -1001)
  end
  return {current, stored, raised, result}
end
