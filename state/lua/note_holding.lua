local label, what, keep_ms = unpack(ARGV)
hold(bucket, label, what, keep_ms == '0' and 'inf' or now + keep_ms)
