-- The arguments are a worker, an epoch and a count, for each worker in turn.
for i = 1, #ARGV, 3 do
  if not is_intact(ARGV[i], ARGV[i + 1], ARGV[i + 2]) then return false end
end
return true
