-- Operations on the keys of releases 0.1 and 0.2. ARGV[1] names the operation.

local operation = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Returns the key's old record. If it has none, also returns the end of its mark.
local function read(key)
  local text = redis.pcall('GET', key)
  if type(text) ~= 'string' then return false, 0 end
  local marked = text:match('^{"v":2,"until":(%d+)}$')
  return not marked and text, tonumber(marked)
end

local function write(key, text, milliseconds)
  redis.call('PEXPIRE', key, milliseconds)  -- At maxmemory, SET works only after another write.
  redis.call('SET', key, text, 'PX', milliseconds)
end

-- KEYS: a record.
if operation == 'read' then return {now, (read(KEYS[1]))} end

-- KEYS: records. ARGV: for each, how long from now and until when to mark it. Both may be 0.
-- Returns the first old record, if there is one.
if operation == 'claim' then
  for i, key in ipairs(KEYS) do
    local text, marked = read(key)
    if text then return {i, text, now} end
    local last = math.max(now + ARGV[2 * i], ARGV[2 * i + 1])
    if last > now then
      last = math.max(marked, last + 60000)  -- The step comes a little later.
      write(key, string.format('{"v":2,"until":%.0f}', last), last - now)
    end
  end
  return false
end

-- KEYS: a record. ARGV: its text, its new text, and for how many milliseconds that lasts.
if operation == 'swap' then
  if redis.pcall('GET', KEYS[1]) ~= ARGV[2] then return 0 end
  write(KEYS[1], ARGV[3], ARGV[4])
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
