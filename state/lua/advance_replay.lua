-- Only one report of a batch counts, however many workers ran it.
local replay, changes = KEYS[1], KEYS[2]
local from, to, counts, keep_ms = unpack(ARGV, 1, 4)
if redis.call('HGET', replay, 'done') ~= from then return end
redis.call('HSET', replay, 'done', to, 'counts', counts)
for i = 5, #ARGV do redis.call('RPUSH', changes, ARGV[i]) end
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, keep_ms) end
