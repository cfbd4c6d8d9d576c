-- The waitlist operations. ARGV[1] names the operation.
-- KEYS: a list's ids by rank, by due time and by name; its data by id; the set of all lists that
-- have entries; and the schedule.
--
-- The schedule has the first key of each list. Its score is the time of the list's next look, in
-- microseconds. Each change gives it a new score, by which 'postpone' knows that it comes too late.
-- A schedule that can't be written must not stop a list from working, hence the pcall.

local operation = ARGV[1]
local order, due, ids, data, lists, schedule = unpack(KEYS)
local clock = redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

-- Lua's own conversion would round a number of this size.
local function digits(number)
  return string.format('%.0f', number)
end

if operation == 'park' then
  local list, id, bytes, due_in, room, rank = unpack(ARGV, 2)
  if redis.call('ZCARD', order) >= tonumber(room) then return 0 end
  -- A script that fails is not rolled back. So fail on a key of the wrong type before any write.
  redis.call('ZCARD', due)
  redis.call('ZCARD', ids)
  redis.call('HGET', data, id)
  if rank == '' then  -- It goes last even if the clock has gone back.
    local last = redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2]
    rank = digits(math.max(micros, (last or 0) + 1))
  end
  redis.call('SADD', lists, list)
  redis.call('HSET', data, id, bytes)
  redis.call('ZADD', order, rank, id)
  redis.call('ZADD', due, digits(now + due_in), id)
  redis.call('ZADD', ids, 0, id)
  redis.pcall('ZADD', schedule, digits(micros), order)
  return 1
end

if operation == 'remove' then
  local list, id = unpack(ARGV, 2)
  -- Counted first: while its slot moves, a cluster refuses to read a key that was just emptied.
  local length = redis.call('ZCARD', order)
  if redis.call('ZREM', order, id) == length then
    redis.call('SREM', lists, list)
    redis.pcall('ZREM', schedule, order)
  end
  redis.call('ZREM', due, id)
  redis.call('ZREM', ids, id)
  redis.call('HDEL', data, id)
  return 1
end

if operation == 'postpone' then
  local seen, delay = tonumber(ARGV[2]), tonumber(ARGV[3])
  local soonest = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  if not soonest then
    redis.call('ZREM', schedule, order)
  elseif tonumber(redis.call('ZSCORE', schedule, order)) == seen then
    redis.pcall('ZADD', schedule, digits(1000 * math.min(soonest, now + delay)), order)
  end
  return 1
end

-- KEYS: only the set of lists and the schedule.
-- Returns a score, and the first keys of the lists that need a look, which now have that score.
if operation == 'neglected' then
  local lists, schedule = unpack(KEYS)
  local stem, most, scanned, spot_checks = ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
  local score = digits(micros)
  local found = redis.call('ZRANGEBYSCORE', schedule, '-inf', score, 'LIMIT', 0, most)
  local some = redis.call('SRANDMEMBER', lists, scanned)
  for _, list in ipairs(some) do
    if not redis.call('ZSCORE', schedule, stem .. list) then found[#found + 1] = stem .. list end
  end
  for _, list in ipairs(redis.call('SRANDMEMBER', lists, spot_checks)) do
    found[#found + 1] = stem .. list
  end
  local chosen = {}
  for i = 1, math.min(#found, most) do
    chosen[i] = found[i]
    redis.pcall('ZADD', schedule, score, found[i])
  end
  return {micros, chosen}
end

local function entries(found)
  for i, id in ipairs(found) do
    local rank = tonumber(redis.call('ZSCORE', order, id)) or 0
    found[i] = {id, rank, redis.call('HGET', data, id) or ''}
  end
  return found
end

if operation == 'first' then
  return entries(redis.call('ZRANGE', order, ARGV[2], ARGV[3]))
end

if operation == 'find' then
  return entries(redis.call('ZRANGEBYLEX', ids, '[' .. ARGV[2], '(' .. ARGV[2] .. 'g'))
end

if operation == 'due' then
  return entries(redis.call('ZRANGEBYSCORE', due, '-inf', digits(now), 'LIMIT', 0, ARGV[2]))
end
