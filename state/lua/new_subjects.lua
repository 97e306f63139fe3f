-- Stores each given record whose subject has none. Returns the subjects that have another.
local others = {}
for at = 1, #ARGV, 2 do
  local subject, record = ARGV[at], ARGV[at + 1]
  if redis.call('HSETNX', KEYS[1], subject, record) == 0
    and redis.call('HGET', KEYS[1], subject) ~= record then
    others[#others + 1] = subject
  end
end
return others
