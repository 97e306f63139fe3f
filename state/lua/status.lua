-- For each call:
enter(KEYS[1])
local status = redis.call('HGET', task_key(ARGV[1]), 'status')
return status or find_marker(ARGV[1]) and 'finished'
