-- Returns the store's time. It also keeps the clock's hash current, confirms a step that has lasted, and deletes the
-- meters whose charges have all expired. Redis's own expiry cannot do that, since it follows the wall clock.
--
-- KEYS[1] is the sorted set of meters, each scored by the expiry time of its last charge. ARGV: the prefixes of a
-- meter's expirations key and of its amounts key.

local MAX_DELETED_METERS = 1000

local wall = read_wall_clock()
local state = read_clock_state()
time = filter_time(wall)
local is_same_step = math.abs(time - wall - state.offset) <= STEP_TOLERANCE
local since = is_same_step and state.offset ~= 0 and state.since or time
if time - since >= STEP_CONFIRMATION then time = wall end

if math.abs(wall - state.wall) >= STEP_TOLERANCE / 2 or time - wall ~= state.offset then
  local offset = format_integer(time - wall)
  call('HSET', CLOCK, 'wall', format_integer(wall), 'offset', offset, 'since', format_integer(since))
end

local idle_meters = call('ZRANGE', KEYS[1], '-inf', format_integer(time), 'BYSCORE', 'LIMIT', '0', MAX_DELETED_METERS)
for _, expirations_key in ipairs(idle_meters) do
  -- A process of release 0.1.0 charges a meter without updating its score.
  local last_expiry = call('ZRANGE', expirations_key, '-1', '-1', 'WITHSCORES')[2]
  if last_expiry and tonumber(last_expiry) > time then
    call('ZADD', KEYS[1], last_expiry, expirations_key)
  else
    call('DEL', expirations_key, ARGV[2] .. expirations_key:sub(#ARGV[1] + 1))
    call('ZREM', KEYS[1], expirations_key)
  end
end
return time
