-- Applies a group of commits, and returns for each the index of the guard that failed, or -1.
--
-- Redis has no rollback, so all guards of a commit are checked before its first write, and the script's flags make a
-- full or read-only server reject it before it runs. Commands cost far more than Lua does, so writes that can be merged
-- are collected in tables and applied once, at the end.
--
-- KEYS[1] is the feed. `encoding.rs` encodes ARGV[1]: `names` holds the recurring keys of indexes, counters and meters,
-- and `ops` refers to them by index. KEYS[2] exists while a dump is in progress, and KEYS[3] is the set of items that
-- it must reread. KEYS[4] lists the meters for `tick.lua`.

local names, ops = cmsgpack.unpack(ARGV[1])

local COMMIT, LENGTH, VALUE, CAPACITY, EMPTY = 0, 1, 2, 3, 4
local APPEND, DROP, SET, INSERT, REMOVE, ADD, ADD_LARGE, CHARGE, REFUND, APPEND_FEED = 5, 6, 7, 8, 9, 10, 11, 12, 13, 14

local lengths = {} -- by key
local values = {} -- by key; false for one that is absent
local members = {} -- by index, then by member: true to insert, false to remove
local sums = {} -- by counter: what is still to be added
local stored = {} -- by counter: what Redis holds
local charge_sums = {} -- by meter: the sum of its charges
local changed = {} -- by meter: whether that sum is still to be written
local feed_records = {}
local dump_token = call('GET', KEYS[2])

local function call_in_chunks(command, key, list, first, last)
  for from = first, last, CHUNK_SIZE do
    call(command, key, unpack(list, from, math.min(from + CHUNK_SIZE - 1, last)))
  end
end

local function write_index(index)
  local inserts, removals = {}, {}
  local inserted, removed = 0, 0
  for member, present in pairs(members[index]) do
    if present then
      inserts[inserted + 1] = '0'
      inserts[inserted + 2] = member
      inserted = inserted + 2
    else
      removals[removed + 1] = member
      removed = removed + 1
    end
  end
  call_in_chunks('ZREM', names[index], removals, 1, removed)
  call_in_chunks('ZADD', names[index], inserts, 1, inserted)
  members[index] = nil
end

-- Redis does the sum, in 64 bits. A counter that would overflow stops at its bound instead of ending the script.
local function add_to_counter(counter, amount)
  local group, name = names[counter], names[counter + 1]
  local value = redis.pcall('HINCRBY', group, name, amount)
  if value == 0 then
    call('HDEL', group, name)
  elseif type(value) == 'table' then
    call('HSET', group, name, tonumber(amount) < 0 and '-9223372036854775808' or '9223372036854775807')
  end
  stored[counter] = nil
end

local function get_charge_sum(meter)
  charge_sums[meter] = charge_sums[meter] or sum_unexpired_charges(names[meter], names[meter + 1])
  return charge_sums[meter]
end

local function refund_charge(meter, tag)
  local total = get_charge_sum(meter)
  local amount = call('HGET', names[meter + 1], tag)
  if amount then
    call('ZREM', names[meter], tag)
    call('HDEL', names[meter + 1], tag)
    add_amount(total, -1, amount)
    changed[meter] = true
  end
end

-- The year 9999, in milliseconds. It replaces the expiry that release 0.1.0 set, whose ACL does not allow PERSIST.
local NEVER = '253402300799000'

-- `tick.lua` deletes both keys after the last charge, so an idle meter leaves nothing behind.
local function write_charge_sum(meter)
  local expirations_key, amounts_key = names[meter], names[meter + 1]
  local last = call('ZRANGE', expirations_key, '-1', '-1', 'WITHSCORES')[2]
  if not last then return call('DEL', amounts_key) end
  call('ZADD', KEYS[4], last, expirations_key)
  call('HSET', amounts_key, '', format_sum(charge_sums[meter]))
  call('PEXPIREAT', expirations_key, NEVER)
  call('PEXPIREAT', amounts_key, NEVER)
end

-- Returns whether the guard at index `i` passes, and the index of the next op.
local function check_guard(i)
  local op, a, b = ops[i], ops[i + 1], ops[i + 2]
  if op == LENGTH then
    lengths[a] = lengths[a] or call('LLEN', a)
    return lengths[a] == b, i + 3
  elseif op == VALUE then
    if values[a] == nil then values[a] = call('GET', a) end
    return values[a] == b, i + 3
  elseif op == CAPACITY then
    stored[a] = stored[a] or tonumber(call('HGET', names[a], names[a + 1]) or 0)
    local sum = get_charge_sum(b)
    return stored[a] + (sums[a] or 0) + (sum.high * LIMB + sum.low) <= ops[i + 3], i + 4
  elseif op == EMPTY then
    if members[a] then write_index(a) end
    return #call('ZRANGE', names[a], b, ops[i + 3], 'BYLEX', 'LIMIT', '0', '1') == 0, i + 4
  end
end

local function track_change(op, a, b)
  if op == APPEND_FEED then return end
  local has_member = op == INSERT or op == REMOVE or op == CHARGE or op == REFUND
  call('SADD', KEYS[3], cmsgpack.pack(names[a] or a, has_member and b or ''))
end

-- Applies the writes from index `i` up to `end_index`. The most frequent ops are tested first.
local function apply_writes(i, end_index)
  while i < end_index do
    local op, a, b = ops[i], ops[i + 1], ops[i + 2]
    if dump_token then track_change(op, a, b) end
    if op == ADD then
      sums[a] = (sums[a] or 0) + b
      i = i + 3
    elseif op == INSERT or op == REMOVE then
      members[a] = members[a] or {}
      members[a][b] = op == INSERT
      i = i + 3
    elseif op == APPEND then
      call_in_chunks('RPUSH', a, ops, i + 3, i + 2 + b)
      lengths[a] = lengths[a] and lengths[a] + b
      i = i + 3 + b
    elseif op == APPEND_FEED then
      feed_records[#feed_records + 1] = a
      i = i + 2
    elseif op == SET then
      if b then call('SET', a, b) else call('DEL', a) end
      values[a] = b
      i = i + 3
    elseif op == CHARGE then
      local amount, ttl = ops[i + 3], ops[i + 4]
      refund_charge(a, b)
      if ttl > 0 then
        call('ZADD', names[a], format_integer(get_time() + ttl), b)
        call('HSET', names[a + 1], b, amount)
        add_amount(charge_sums[a], 1, amount)
        changed[a] = true
      end
      i = i + 5
    elseif op == REFUND then
      refund_charge(a, b)
      i = i + 3
    elseif op == ADD_LARGE then
      add_to_counter(a, b)
      i = i + 3
    elseif op == DROP then
      call('DEL', a)
      lengths[a] = 0
      i = i + 2
    end
  end
end

local function apply_commit(i, guard_count, end_index)
  for guard_index = 0, guard_count - 1 do
    local passed, next_index = check_guard(i)
    if not passed then return guard_index end
    i = next_index
  end
  apply_writes(i, end_index)
  return -1
end

local outcomes = {}
local i = 1
while ops[i] == COMMIT do
  local guard_count, end_index = ops[i + 1], ops[i + 2]
  outcomes[#outcomes + 1] = apply_commit(i + 3, guard_count, end_index)
  i = end_index
end

for index in pairs(members) do write_index(index) end
for counter, sum in pairs(sums) do
  if sum ~= 0 then add_to_counter(counter, format_integer(sum)) end
end
for meter in pairs(changed) do write_charge_sum(meter) end
if #feed_records > 0 then call('XADD', KEYS[1], '0-*', '', table.concat(feed_records)) end
-- The set outlives the token, which the dump renews for a minute at a time.
if dump_token then call('EXPIRE', KEYS[3], '86400') end
return outcomes
