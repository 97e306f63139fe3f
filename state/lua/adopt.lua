-- Gives its label to a task that was stored without one, or before encryption was turned on.
-- The other arguments are the sealed forms of its signals, by name, and of its entries.
local id, token, label, format, position, requests, signals = unpack(ARGV, 1, 7)
if not owns(id, token) then return -1 end

redis.call('HSET', task_key(id), 'subject', label)
hold(bucket, label, 't:' .. id, 'inf')
if #ARGV == 3 then return 1 end
redis.call('HSET', task_key(id), 'format', format, 'position', position, 'requests', requests)
redis.call('HDEL', task_key(id), 'reason')
local first_entry = 8 + 2 * signals
for i = 8, first_entry - 1, 2 do redis.call('HSET', signals_key(id), ARGV[i], ARGV[i + 1]) end
for i = first_entry, #ARGV do redis.call('LSET', journal_key(id), i - first_entry, ARGV[i]) end
return 1
