-- What remains of a finished task: `HASH,FINGERPRINT,KEY,STATUS,GENERATION,EXPIRY,ARCHIVE`.
-- Markers are members of sets in lexical order, which is smaller than a key each and lets an event
-- ID find them. Each set holds a slice of the window and expires whole.
local function find_marker(id)
  for _, slice in ipairs(redis.call('ZREVRANGEBYSCORE', SLICES, '+inf', NOW)) do
    local key = bucket .. 'd:' .. slice
    local text = redis.call('ZRANGEBYLEX', key, '[' .. id, '(' .. id .. '~', 'LIMIT', '0', '1')[1]
    if text then
      local fingerprint, generation, expiry = string.match(text, '^%x+,(%x*),%x*,%a,(%d+),(%x+),')
      if tonumber(expiry, 16) <= now then return nil end
      return {key = key, text = text, fingerprint = fingerprint, generation = tonumber(generation)}
    end
  end
end

local function put_marker(id, fingerprint, gate, status, generation, archive, ended, window_ms)
  local expiry, step = ended + window_ms, math.ceil(window_ms / 8)
  local slice = string.format('%d', math.ceil(expiry / step) * step)
  local letter = status == 'cancelled' and 'x' or string.sub(status, 1, 1)
  local text = string.format(
    '%s,%.8s,%.6s,%s,%d,%x,%s', id, fingerprint, gate, letter, generation, expiry, archive)
  local key = bucket .. 'd:' .. slice
  redis.call('ZADD', key, '0', text)
  if redis.call('ZCARD', key) == 1 then keep_until(key, slice) end
  if is_first('list', key) and redis.call('ZADD', SLICES, slice, slice) == 1 then
    redis.call('ZREMRANGEBYSCORE', SLICES, 0, now)
    keep_until(SLICES, redis.call('ZRANGE', SLICES, -1, -1)[1])
  end
end

local function forget_ending(id)
  local marker = find_marker(id)
  if marker then redis.call('ZREM', marker.key, marker.text) end
  redis.call('ZREM', DONE, id)
  redis.call('ZREM', DONE .. ':' .. (redis.call('HGET', task_key(id), 'status') or ''), id)
end
