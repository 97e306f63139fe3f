-- Our scripts work out most of their keys, which all share the declared key's slot.
return redis.call('EXISTS', KEYS[1] .. 'undeclared')
