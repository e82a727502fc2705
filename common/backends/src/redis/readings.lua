-- KEYS: the meters' counter group, then each meter's expirations key and amounts key. ARGV: the meters' names. Returns,
-- for each meter, its counter, the sum of its charges, and the microseconds until the next one expires.

local readings = {}
for i, name in ipairs(ARGV) do
  local expirations_key, amounts_key = KEYS[2 * i], KEYS[2 * i + 1]
  local total = sum_unexpired_charges(expirations_key, amounts_key)
  local next_expiry = call('ZRANGE', expirations_key, '0', '0', 'WITHSCORES')[2]
  readings[i] = {call('HGET', KEYS[1], name) or 0, format_sum(total), next_expiry and next_expiry - get_time() or false}
end
return readings
