-- Meters, shared by `commit.lua` and `readings.lua`.
--
-- Lua's numbers are doubles, which are exact up to 2^53, and one approved charge can exceed that. So the sum of a
-- meter's charges is kept as `high * LIMB + low`, and amounts are passed and stored as decimal text.

-- The maximum number of arguments per command, well below the limit of `unpack`. Even, so that pairs stay together.
local CHUNK_SIZE = 1000
local LIMB, LIMB_DIGITS = 1e9, 9

-- `sign` is 1 or -1, and `amount` is not negative.
local function add_amount(sum, sign, amount)
  local low = sum.low + sign * tonumber(amount:sub(-LIMB_DIGITS))
  sum.high = sum.high + sign * (tonumber(amount:sub(1, -LIMB_DIGITS - 1)) or 0) + math.floor(low / LIMB)
  sum.low = low % LIMB
end

local function format_sum(sum)
  -- An inexact sum of release 0.1.0 can fall below zero. It is then stored as negative, and so computed again.
  if sum.high < 0 then return '-1' end
  return sum.high > 0 and string.format('%d%09d', sum.high, sum.low) or format_integer(sum.low)
end

local function add_charges(sum, sign, amounts_key, tags)
  for _, amount in ipairs(call('HMGET', amounts_key, unpack(tags))) do add_amount(sum, sign, amount or '0') end
end

local function read_sum(expirations_key, amounts_key)
  local sum = {high = 0, low = 0}
  local text = call('HGET', amounts_key, '') or '0'
  if text:sub(1, 1) ~= '-' then
    add_amount(sum, 1, text)
    return sum
  end
  -- Release 0.1.0 stored a negative sum after an overflow.
  for first = 0, math.huge, CHUNK_SIZE do
    local tags = call('ZRANGE', expirations_key, first, first + CHUNK_SIZE - 1)
    if #tags == 0 then return sum end
    add_charges(sum, 1, amounts_key, tags)
  end
end

-- Returns the sum of the unexpired charges. Deletes the expired ones, so each charge is visited only once.
local function sum_unexpired_charges(expirations_key, amounts_key)
  local sum = read_sum(expirations_key, amounts_key)
  local now = format_integer(get_time())
  while true do
    local tags = call('ZRANGE', expirations_key, '-inf', now, 'BYSCORE', 'LIMIT', '0', CHUNK_SIZE)
    if #tags == 0 then return sum end
    add_charges(sum, -1, amounts_key, tags)
    call('ZREM', expirations_key, unpack(tags))
    call('HDEL', amounts_key, unpack(tags))
    call('HSET', amounts_key, '', format_sum(sum))
  end
end

