return (is_intact(unpack(ARGV)))
