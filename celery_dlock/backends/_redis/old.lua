-- Operations on the keys of releases 0.1 and 0.2. ARGV[1] names the operation.

local operation = ARGV[1]

-- KEYS: records. Returns the time in milliseconds, and the text of each that is a string.
if operation == 'read' then
  local clock = redis.call('TIME')
  local found = {clock[1] * 1000 + math.floor(clock[2] / 1000)}
  for i, key in ipairs(KEYS) do
    local text = redis.pcall('GET', key)
    found[i + 1] = type(text) == 'string' and text
  end
  return found
end

-- KEYS: a record. ARGV: its text, its new text, and for how many milliseconds that lasts.
if operation == 'swap' then
  if redis.pcall('GET', KEYS[1]) ~= ARGV[2] then return 0 end
  redis.call('DEL', KEYS[1])  -- At maxmemory, Redis allows SET only after another write.
  redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4])
  return 1
end

-- KEYS: a waitlist's ids by rank, by due time and by name; its data by id; the set of all lists
-- that have entries; and their schedule.
local order, due, ids, data, lists, schedule = unpack(KEYS)

-- ARGV: the first and the last position.
if operation == 'entries' then
  local found = redis.call('ZRANGE', order, ARGV[2], ARGV[3])
  for i, id in ipairs(found) do
    found[i] = {id, tonumber(redis.call('ZSCORE', order, id)), redis.call('HGET', data, id) or ''}
  end
  return found
end

-- ARGV: the list's name, and ids.
if operation == 'remove' then
  local left = redis.call('ZCARD', order)
  for i = 3, #ARGV do
    left = left - redis.call('ZREM', order, ARGV[i])
    redis.pcall('ZREM', due, ARGV[i])
    redis.pcall('ZREM', ids, ARGV[i])
    redis.pcall('HDEL', data, ARGV[i])
  end
  if left == 0 then
    redis.call('SREM', lists, ARGV[2])
    redis.pcall('ZREM', schedule, order)
  end
end
