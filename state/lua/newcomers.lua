-- Returns their IDs and events in turn. The arguments after the count are IDs to leave out.
local passed, found = {}, {}
for i = 3, #ARGV do passed[ARGV[i]] = true end
for _, other in ipairs(newcomers(ARGV[1], tonumber(ARGV[2]), passed)) do
  found[#found + 1] = other
  found[#found + 1] = redis.call('LINDEX', journal_key(other), 0)
end
return found
