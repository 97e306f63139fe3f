add_costs(1)
