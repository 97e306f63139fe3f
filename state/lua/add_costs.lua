add_costs(ARGV, 1)
