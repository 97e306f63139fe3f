local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
-- Redis is slow to spell a number.
local NOW = string.format('%d', now)
