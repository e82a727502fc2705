-- One step of a dump: reads the current state of some items, and a page of the feed.
--
-- An item is a key and, for an index or a meter, one of its members. While a dump is in progress, `commit.lua` adds
-- every item that it changes to a set, and the dump rereads those. At the step that empties the set, the latest reading
-- of every item is its current value, so the dump is a consistent snapshot.
--
-- KEYS: the feed, the dump's token, the set. ARGV: the token, its TTL in milliseconds, the offset of the kind in a key,
-- the first feed id to read, the number of changed items to take, then the key and member of each further item. Returns
-- false if the token is no longer held. Otherwise the readings, the feed's entries, and the size of the set.

local call = redis.call
if call('GET', KEYS[2]) ~= ARGV[1] then return false end
call('PEXPIRE', KEYS[2], ARGV[2])

local kind_offset = tonumber(ARGV[3])
local readings = {}

local function read_item(key, member)
  local kind = key:sub(kind_offset, kind_offset)
  local values = {}
  if kind == 'l' then
    values = call('LRANGE', key, 0, -1)
  elseif kind == 'c' then
    values = {call('GET', key) or nil}
  elseif kind == 'n' then
    values = call('HGETALL', key)
  elseif kind == 'i' then
    values = {call('ZSCORE', key, member) or nil}
  elseif kind == 'e' then
    local expires_at = call('ZSCORE', key, member)
    if expires_at then
      local amounts_key = key:sub(1, kind_offset - 1) .. 'a' .. key:sub(kind_offset + 1)
      values = {expires_at, call('HGET', amounts_key, member) or '0'}
    end
  end
  readings[#readings + 1] = {key, member, values}
end

for i = 6, #ARGV, 2 do read_item(ARGV[i], ARGV[i + 1]) end
for _, item in ipairs(call('SPOP', KEYS[3], ARGV[5])) do read_item(cmsgpack.unpack(item)) end
return {readings, call('XRANGE', KEYS[1], ARGV[4], '+', 'COUNT', 256), call('SCARD', KEYS[3])}
