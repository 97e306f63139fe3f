-- The empty string stands for no value.
local old, new, keep_ms, is_guard = unpack(ARGV)
drop_if_over(KEYS[1])
local current = redis.call('GET', KEYS[1]) or ''
if current ~= old and current ~= new then return current end

redis.call('DEL', KEYS[1], KEYS[1] .. ':until')
if new == '' then return new end
redis.call('SET', KEYS[1], new)
if keep_ms ~= '0' then
  if is_guard == '1' then
    keep_until(KEYS[1], now + keep_ms)
  else
    redis.call('PEXPIRE', KEYS[1], keep_ms)
  end
end
return new
