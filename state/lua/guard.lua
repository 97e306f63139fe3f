-- Gives a key the kind of expiry that suits Redis's present policy.
local at, left = drop_if_over(KEYS[1]), redis.call('PTTL', KEYS[1])
if left > 0 or at then keep_until(KEYS[1], left > 0 and now + left or at) end
