-- How rows are stored. The other scripts of steps are appended to this one.
--
-- A name is one sorted set, so a cluster moves it whole. All scores are 0, and the members sort as
--   #LOAD COUNT                     the head
--   PLACE ID \0 FIELDS \0 DATA      for each row. PLACE is its tier and its time
--   i ID \0 PLACE FIELDS            for each row, to find it by its id
-- FIELDS are the weight, stamp, since, renewed and owner. Long data is in a hash of its own, and
-- then the row ends after its fields.
--
-- KEYS: the names; the root, which all keys start with; the last stamp. Nothing is stored at the
-- root. It is listed since a cluster runs no script with a missing key while its slot moves.

local call, format = redis.call, string.format
local operation, root, stamp_key = ARGV[1], KEYS[#KEYS - 1], KEYS[#KEYS]
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
-- How many more ended rows this script may delete, so that it keeps no other client waiting.
local budget = 1000
local ZERO = '00000000000000000'

local function sortable(number)
  if number == 0 then return ZERO end
  return number > 0 and format('%017.0f', number) or format('-%016.0f', number + 2 ^ 53)
end

local function unsortable(text)
  return text:byte() == 45 and text:sub(2) - 2 ^ 53 or tonumber(text)
end

local function end_of(member) return unsortable(member:sub(18, 34)) end
local function id_of(member) return member:match('^%Z*', 35) end
local function data_key(name) return root .. 'data:' .. name.key:sub(#root + 1) end

local function last_stamp()
  return root and tonumber(redis.pcall('GET', stamp_key)) or 0
end

-- Returns nil and the reason if the key has something else. In what it returns, `rows` has the rows
-- that were looked up, `head` and `first` are members, and no row ends before `soonest`.
local function open(key)
  local front = redis.pcall('ZRANGE', key, '0', '1')
  if front.err then
    if not front.err:find('WRONGTYPE') then error(front.err, 0) end
    return nil, 'it has the wrong Redis type'
  end
  local name = {key = key, load = 0, count = 0, rows = {}, head = front[1], first = front[2]}
  name.is_record = not root or key:sub(#root + 1, #root + 6) == 'lease:'
  if name.head then
    local load, count = name.head:match('^#(%-?%d+) (%d+)$')
    if not (load and name.first and name.first:find('^[%d-]%d+[%d-]%d')) then
      return nil, 'its format is not known; upgrade celery-dlock'
    end
    name.load, name.count, name.listed = tonumber(load), tonumber(count), true
    name.soonest = end_of(name.first)
  end
  return name
end

-- The member that starts with this text and a NUL.
local function find(name, start)
  return call('ZRANGEBYLEX', name.key, '[' .. start .. '\0', '(' .. start .. '\1')[1]
end

local function get(name, id)
  local row = name.rows[id]
  if row == nil and name.listed and name.count > 0 then
    local member = find(name, 'i' .. id)
    if member then
      local place = member:sub(#id + 3, #id + 36)
      local weight, stamp, since, renewed, owner =
        member:match('^(%S+) (%S+) (%S+) (%S) (.*)', #id + 37)
      row = {
        member = member, place = place, at = end_of(place), weight = tonumber(weight),
        stamp = stamp, since = since, renewed = renewed, owner = owner,
      }
    end
    name.rows[id] = row or false
  end
  return row
end

-- The member that has the row's data.
local function whole(name, id, row)
  row.whole = row.whole or find(name, row.place .. id)
  return row.whole
end

local function front(name, count, skip)
  count = math.min(count, name.count - skip)
  if count <= 0 then return {} end
  if count == 1 and skip == 0 and not name.changed then return {name.first} end
  skip = skip + (name.head and 1 or 0)
  return call('ZRANGE', name.key, skip, skip + count - 1)
end

local function short_data(member) return member:match('^%Z*%z%Z*%z(.*)') end

local function remove(name, id, keep_data)
  local row = get(name, id)
  if not row then return end
  name.load, name.count = name.load - row.weight, name.count - 1
  name.rows[id], name.changed = false, true
  if name.count == 0 and not keep_data then
    call('DEL', name.key, data_key(name))
    name.head = nil
  else
    call('ZREM', name.key, row.member, whole(name, id, row))
    if not (keep_data or short_data(row.whole)) then redis.pcall('HDEL', data_key(name), id) end
  end
end

-- Without data, the row keeps what it has.
local function store(name, id, row, tier, data, is_long)
  if name.is_record and row.at <= now then return remove(name, id) end
  local old = get(name, id)
  local short = not is_long and (data or short_data(whole(name, id, old)))
  remove(name, id, not data)
  if is_long then call('HSET', data_key(name), id, data) end
  local fields = format('%.0f %s %s %s ', row.weight, row.stamp, row.since, row.renewed)
    .. row.owner
  row.place = sortable(tier) .. sortable(row.at)
  row.member = 'i' .. id .. '\0' .. row.place .. fields
  row.whole = row.place .. id .. '\0' .. fields .. (short and '\0' .. short or '')
  call('ZADD', name.key, '0', row.member, '0', row.whole)
  name.load, name.count = name.load + row.weight, name.count + 1
  name.rows[id], name.changed = row, true
  if row.at < (name.soonest or math.huge) then name.soonest, name.sooner = row.at, true end
end

-- Writes the head, and keeps two sorted sets: all names, and the records by a time that is not
-- after their first end. A name must work even if those two are damaged, hence the pcall.
local function close(name)
  local head = name.count > 0 and format('#%.0f %.0f', name.load, name.count) or nil
  if head ~= name.head then
    if head then call('ZADD', name.key, '0', head) end
    if name.head then call('ZREM', name.key, name.head) end
    name.head = head
  end
  if not root then return end
  local member = name.key:sub(#root + 1)
  if head then
    if not name.listed then redis.pcall('ZADD', root .. 'names', '0', member) end
    if name.is_record and name.sooner then
      redis.pcall('ZADD', root .. 'ends', name.soonest, member)
    end
  elseif name.listed then
    redis.pcall('ZREM', root .. 'names', member)
    if name.is_record then redis.pcall('ZREM', root .. 'ends', member) end
  end
  name.listed, name.sooner = head ~= nil, false
end

local function has_ended_rows(name)
  return name.is_record and name.count > 0 and name.soonest <= now
end

-- Deletes as many of them as the budget allows.
local function drop_ended_rows(name)
  if budget <= 0 then return end
  local future = '(' .. ZERO .. sortable(now + 1)
  local ended = call('ZRANGEBYLEX', name.key, '[-', future, 'LIMIT', 0, budget)
  local members = {}
  for i, member in ipairs(ended) do
    local id, fields, weight, data = member:match('^(%Z*)%z((%S+)%Z*)(%z?)', 35)
    members[2 * i - 1], members[2 * i] = member, 'i' .. id .. '\0' .. member:sub(1, 34) .. fields
    name.load = name.load - weight
    if data == '' and root then redis.pcall('HDEL', data_key(name), id) end
  end
  budget, name.count, name.rows = budget - #ended, name.count - #ended, {}
  call('ZREM', name.key, unpack(members))
  name.first = name.count > 0 and call('ZRANGE', name.key, '1', '1')[1] or nil
  name.soonest = name.first and end_of(name.first)
  close(name)
end

-- Looks at up to this many records that may have ended. Returns whether there may be more.
local function purge(most)
  local ends = root .. 'ends'
  local members = call('ZRANGEBYSCORE', ends, '-inf', now, 'LIMIT', 0, most)
  for _, member in ipairs(members) do
    local name = open(root .. member)
    if name and has_ended_rows(name) and not pcall(drop_ended_rows, name) then name = nil end
    call('ZREM', ends, member)
    if name and name.count > 0 then
      call('ZADD', ends, name.soonest, member)
    elseif name then
      redis.pcall('ZREM', root .. 'names', member)
    end
  end
  return #members == most or budget <= 0
end
