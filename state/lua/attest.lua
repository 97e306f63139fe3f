-- Given a task, it also says whether the owner's journal is still whole.
local id, token, length = unpack(ARGV)
return witnessed(function()
  return id and owns(id, token) and redis.call('LLEN', journal_key(id)) >= tonumber(length)
end)
