-- Given a task, it also says whether the owner's journal is still whole.
-- For each call:
enter(KEYS[1])
return witnessed(ARGV, function()
  local id, token, length = unpack(ARGV)
  return id and owns(id, token) and redis.call('LLEN', journal_key(id)) >= tonumber(length)
end)
