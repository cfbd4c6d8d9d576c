-- Both contracts on Redis. ARGV[1] names the operation. The rules for leases, and their format,
-- are those of _record.py.

local operation = ARGV[1]

-- Most leases have no hold, meet no one, and end before their first renewal. Their record is
-- written and recognized as text, by a space that cjson never writes, and expires with them.
local untouched = '{"v": 1,"leases":[{"owner":'

if operation == 'release' then
  local start = untouched .. cjson.encode(ARGV[2])
  if (redis.call('GET', KEYS[1]) or ''):sub(1, #start) == start then
    redis.call('DEL', KEYS[1])
    return 1 + 2 * redis.call('EXISTS', KEYS[2])
  end
end

local clock = redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

if operation == 'acquire' and (ARGV[7] or '0') == '0' and redis.call('EXISTS', unpack(KEYS)) == 0 then
  -- In two parts, since '%d' may have 32 bits, and Lua's own conversion is slow.
  local fence = string.format('%s%06d', clock[1], clock[2])
  local ends = now + ARGV[3]
  local expires = string.format('%d%03d', ends / 1000, ends % 1000)
  redis.call('SET', KEYS[1], untouched .. cjson.encode(ARGV[2])
    .. ',"info":' .. cjson.encode(ARGV[4]) .. ',"tag":' .. cjson.encode(ARGV[5])
    .. ',"since":' .. string.sub(fence, 1, -4) .. ',"expires":' .. expires
    .. ',"hold":0,"fence":"' .. fence .. '"}],"fence":"' .. fence .. '"}', 'PX', ARGV[3])
  return micros
end

-- Lua's own conversion would round a number of this size.
local function digits(number)
  return string.format('%.0f', number)
end

local function load(key)
  local text = redis.call('GET', key)
  if not text then return {}, 0 end
  local record = cjson.decode(text)
  if record.v ~= 1 then error('a lease has an unknown format; upgrade celery-dlock') end
  local live = {}
  for _, lease in ipairs(record.leases) do
    if lease.expires > now or lease.hold > now then live[#live + 1] = lease end
  end
  return live, record.fence
end

local function save(key, leases, fence)
  local last = now
  for _, lease in ipairs(leases) do last = math.max(last, lease.expires, lease.hold) end
  if last == now then
    redis.call('DEL', key)
  else
    local text = cjson.encode({v = 1, fence = fence, leases = leases})
    redis.call('SET', key, text, 'PX', last - now + 1)
  end
end

local function running(leases, member, value)
  for _, lease in ipairs(leases) do
    if lease[member] == value and lease.expires > now then return lease end
  end
end

-- KEYS: the record, its waitlist's order, and perhaps a second record to read.
if operation == 'acquire' then
  local owner, ttl, info, tag, limit, hold, replacing, fair = unpack(ARGV, 2)
  limit, hold = limit or 1, hold or '0'
  local leases, fence = load(KEYS[1])
  local also = KEYS[3] and load(KEYS[3]) or {}
  local mine = running(leases, 'owner', owner)
  if mine then
    mine.expires = math.max(mine.expires, now + ttl)
    save(KEYS[1], leases, fence)
    return cjson.encode({now = now, also = also, fence = mine.fence, repeated = true})
  end
  local twin = tag ~= '' and running(leases, 'tag', tag)
  if twin then
    twin.contested = true
    save(KEYS[1], leases, fence)
  end
  local others = {}
  for _, lease in ipairs(leases) do
    if lease.owner ~= owner and lease.owner ~= replacing then others[#others + 1] = lease end
  end
  if twin or #others >= tonumber(limit) or (fair == '1' and redis.call('EXISTS', KEYS[2]) == 1) then
    return cjson.encode({now = now, also = also, holders = leases})
  end
  local granted = math.max(fence + 1, micros)
  fence = digits(granted)
  others[#others + 1] = {
    owner = owner, info = info, tag = tag, fence = fence,
    since = now, expires = now + ttl, hold = hold == '0' and 0 or now + hold,
  }
  save(KEYS[1], others, fence)
  if #also == 0 then return granted end
  return cjson.encode({now = now, also = also, fence = fence})
end

-- KEYS: the record and its waitlist's order. Returns bits: 1 held, 2 waiting, 4 kept.
if operation == 'release' then
  local owner, keep_hold, unless_contested = ARGV[2], ARGV[3]:match('(.)(.)')
  local leases, fence = load(KEYS[1])
  local bits = 2 * redis.call('EXISTS', KEYS[2])
  for place, lease in ipairs(leases) do
    if lease.owner == owner then
      if lease.expires > now then
        if lease.contested and unless_contested == '1' then return bits + 5 end
        bits = bits + 1
      end
      lease.expires = 0
      if keep_hold ~= '1' or lease.hold <= now then table.remove(leases, place) end
      save(KEYS[1], leases, fence)
      break
    end
  end
  return bits
end

-- KEYS: records. ARGV: an owner and a TTL for each. Returns each renewed lease's fence, or ''.
if operation == 'renew' then
  local renewed = {}
  for i, key in ipairs(KEYS) do
    local leases, fence = load(key)
    local mine = running(leases, 'owner', ARGV[2 * i])
    if mine then
      mine.expires = math.max(mine.expires, now + ARGV[2 * i + 1])
      mine.renewed = true
      save(key, leases, fence)
    end
    renewed[i] = mine and mine.fence or ''
  end
  return renewed
end

-- KEYS: records.
if operation == 'inspect' then
  local records = {}
  for i, key in ipairs(KEYS) do records[i] = load(key) end
  return cjson.encode({now = now, records = records})
end

-- The rest is the waitlist. KEYS: its ids by rank, by due time and by name; its data by id; and
-- the set of lists that are not empty.
local order, due, ids, data, lists = unpack(KEYS)

if operation == 'park' then
  local list, id, bytes, due_in, room, rank = unpack(ARGV, 2)
  if redis.call('ZCARD', order) >= tonumber(room) then return 0 end
  redis.call('HSET', data, id, bytes)
  redis.call('ZADD', order, rank == '' and digits(micros) or rank, id)
  redis.call('ZADD', due, digits(now + due_in), id)
  redis.call('ZADD', ids, 0, id)
  redis.call('SADD', lists, list)
  return 1
end

if operation == 'remove' then
  local list, id = unpack(ARGV, 2)
  -- Counted first: while its slot moves, a cluster refuses to read a key that was just emptied.
  local length = redis.call('ZCARD', order)
  if redis.call('ZREM', order, id) == length then redis.call('SREM', lists, list) end
  redis.call('ZREM', due, id)
  redis.call('ZREM', ids, id)
  redis.call('HDEL', data, id)
  return 1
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
