#!lua flags=no-writes
-- KEYS: the logs. ARGV: the number of bytes after which to stop, then the first position to read of each log.

local logs = {}
local remaining_bytes = tonumber(ARGV[1])
for i, key in ipairs(KEYS) do
  logs[i] = redis.call('LRANGE', key, ARGV[i + 1], -1)
  for _, entry in ipairs(logs[i]) do remaining_bytes = remaining_bytes - #entry end
  if remaining_bytes <= 0 then break end
end
return logs
