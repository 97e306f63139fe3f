store_memory(KEYS[1], false, unpack(ARGV))
