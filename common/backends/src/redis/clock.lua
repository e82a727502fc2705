-- The store's clock, in microseconds: the server's wall clock, less a step that has not been confirmed. See `clock.rs`.
--
-- Redis has no monotonic clock, so each caller passes the time that it expects by its own. A hash shares the result, so
-- that a process which has just started, or was paused, agrees with the others:
--   wall    the server's clock when the hash was written
--   offset  the store's time minus the server's; 0 unless a step is pending
--   since   the store's time when that step was first seen
--
-- The last key is that hash. The last argument is the expected time, or empty. The constants come from `script.rs`.

local call = redis.call

local CLOCK = table.remove(KEYS)
local expected_time = tonumber(table.remove(ARGV))

local function format_integer(number)
  return string.format('%d', number)
end

local function read_wall_clock()
  local parts = call('TIME')
  return parts[1] * 1000000 + parts[2]
end

local function read_clock_state()
  local fields = call('HMGET', CLOCK, 'wall', 'offset', 'since')
  return {wall = tonumber(fields[1]) or 0, offset = tonumber(fields[2]) or 0, since = tonumber(fields[3]) or 0}
end

local function filter_time(wall)
  if expected_time and math.abs(wall - expected_time) <= STEP_TOLERANCE then return wall end
  local state = read_clock_state()
  local age = wall - state.wall
  if age >= 0 and age <= 2 * STEP_TOLERANCE then return wall + state.offset end
  return expected_time or wall
end

local time
local function get_time()
  time = time or filter_time(read_wall_clock())
  return time
end

