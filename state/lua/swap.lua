-- The empty string stands for no value.
local old, new, keep_ms = unpack(ARGV)
local current = redis.call('GET', KEYS[1]) or ''
if current ~= old and current ~= new then return current end

if new == '' then
  redis.call('DEL', KEYS[1])
elseif keep_ms == '0' then
  redis.call('SET', KEYS[1], new)
else
  redis.call('SET', KEYS[1], new, 'PX', keep_ms)
end
return new
