-- Runs `one` for each of several calls. Each has its counts of keys and arguments, and then those
-- arguments. An error is the reply of its own call, and the others go on.
local replies, key, argument = {}, 1, 1
while argument <= #ARGV do
  local keys, arguments = tonumber(ARGV[argument]), tonumber(ARGV[argument + 1])
  local is_done, reply = pcall(one,
    {unpack(KEYS, key, key + keys - 1)}, {unpack(ARGV, argument + 2, argument + 1 + arguments)})
  if not is_done then
    reply = {err = (type(reply) == 'table' and reply.err or tostring(reply)) .. ' @user_script:'}
  end
  replies[#replies + 1] = reply or false
  key, argument = key + keys, argument + 2 + arguments
end
return replies
