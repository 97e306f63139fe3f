-- Adds the rows, from `first` on, to today's. A row is a name and numbers; the last is a maximum.
local function add_costs(rows, first)
  local key = bucket .. 'c:' .. math.floor(now / 86400000)
  for i = first, #rows, 2 do
    local old, sums = string.gmatch(redis.call('HGET', key, rows[i]) or '', '%d+'), {}
    for number, more in string.gmatch(rows[i + 1], '(%d+)( ?)') do
      local before = tonumber(old() or 0)
      sums[#sums + 1] = string.format('%d', more == '' and math.max(before, number) or before + number)
    end
    if redis.call('HSET', key, rows[i], table.concat(sums, ' ')) == 1 then
      redis.call('EXPIRE', key, 92 * 86400)
    end
  end
end
