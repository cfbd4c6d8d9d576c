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

local call, try = redis.call, redis.pcall
local format, match, search, sub = string.format, string.match, string.find, string.sub
local operation, root, stamp_key = ARGV[1], KEYS[#KEYS - 1], KEYS[#KEYS]
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
-- How many more ended rows this script may delete, so that it keeps no other client waiting.
local budget = 1000
local ZERO = '00000000000000000'

-- Redis is slow to format a float, and so any number that a command is given. But where a C long
-- has 32 bits, %d can't hold a time.
local DIGITS, PADDED, HEAD = '%d', '%017d', '#%d %d'
if #format('%d', now) < 12 then DIGITS, PADDED, HEAD = '%.0f', '%017.0f', '#%.0f %.0f' end

local function digits(number) return number == 1 and '1' or format(DIGITS, number) end

local function sortable(number)
  if number == 0 then return ZERO end
  return number > 0 and format(PADDED, number) or format('-%016.0f', number + 2 ^ 53)
end

local function end_of(member)
  local at = tonumber(sub(member, 18, 34))
  return at > 0 and at or sub(member, 18, 18) == '-' and -at - 2 ^ 53 or 0
end

local function id_of(member) return sub(member, 35, search(member, '\0', 35, true) - 1) end
local function data_key(name) return root .. 'data:' .. sub(name.key, #root + 1) end

local function last_stamp()
  return root and tonumber(try('GET', stamp_key)) or 0
end

-- Returns nil and the reason if the key has something else. In what it returns, `rows` has the rows
-- that were looked up, `head` is a member, and so is `first` unless a change has made it unknown.
-- No row of a record ends before `soonest`.
local function open(key)
  local front = try('ZRANGE', key, '0', '1')
  local head, first, load, count = front[1], front[2], 0, 0
  if head then
    load, count = match(head, '^#(%-?%d+) (%d+)$')
    if not (load and first and search(first, '^[%d-]%d+[%d-]%d')) then
      return nil, 'its format is not known; upgrade celery-dlock'
    end
  elseif front.err then
    if not search(front.err, 'WRONGTYPE') then error(front.err, 0) end
    return nil, 'it has the wrong Redis type'
  end
  local is_record = not root or sub(key, #root + 1, #root + 6) == 'lease:'
  return {
    key = key, load = load + 0, count = count + 0, rows = {}, head = head, first = first,
    listed = head ~= nil, soonest = is_record and (head and end_of(first) or math.huge),
  }
end

-- The member that starts with this text and a NUL.
local function find(name, start)
  return call('ZRANGEBYLEX', name.key, '[' .. start .. '\0', '(' .. start .. '\1')[1]
end

-- A row's `history` is its stamp, since and renewed.
local function get(name, id)
  local row = name.rows[id]
  if row ~= nil or name.count == 0 then return row end
  local first, member, whole = name.first
  if first and id_of(first) == id then
    local fields = sub(first, #id + 36, (search(first, '\0', #id + 36, true) or 0) - 1)
    member, whole = 'i' .. id .. '\0' .. sub(first, 1, 34) .. fields, first
  elseif not first or name.count > 1 then
    member = find(name, 'i' .. id)
  end
  row = false
  if member then
    local weight, history, owner = match(member, '^(%S+) (%S+ %S+ %S) ()', #id + 37)
    row = {
      member = member, whole = whole, place = sub(member, #id + 3, #id + 36),
      weight = weight + 0, history = history, owner = sub(member, owner),
    }
  end
  name.rows[id] = row
  return row
end

-- The member that has the row's data. If that is long, this is the shorter of the row's members.
local function whole(name, id, row)
  row.whole = row.whole or find(name, row.place .. id)
  return row.whole
end

local function front(name, count, skip)
  if count > name.count - skip then count = name.count - skip end
  if count <= 0 then return {} end
  if count == 1 and skip == 0 and name.first then return {name.first} end
  return call('ZRANGE', name.key, digits(skip + 1), digits(skip + count))
end

-- Removes the head and these members, and writes the head anew.
local function shrink(name, weight, count, ...)
  call('ZREM', name.key, name.head, ...)
  name.load, name.count = name.load - weight, name.count - count
  name.head = name.count > 0 and format(HEAD, name.load, name.count) or nil
  if name.head then call('ZADD', name.key, '0', name.head) end
end

local function remove(name, id)
  local row = get(name, id)
  if not row then return end
  if name.count == 1 then
    call('DEL', name.key, data_key(name))
    name.load, name.count, name.head = 0, 0, nil
  else
    shrink(name, row.weight, 1, row.member, whole(name, id, row))
    if #row.whole < #row.member then try('HDEL', data_key(name), id) end
  end
  name.rows[id] = false
  if row.whole == name.first or name.count == 0 then name.first = nil end
end

-- Without data, the row keeps what it has.
local function store(name, id, owner, history, weight, tier, at, data, is_long)
  if name.soonest then
    if at <= now then return remove(name, id) end
    if at < name.soonest then name.soonest, name.sooner = at, true end
  end
  local key, old = name.key, get(name, id)
  local load, count = name.load + weight, name.count + 1
  if old then
    load, count = load - old.weight, count - 1
    if #whole(name, id, old) >= #old.member then
      data = data or sub(old.whole, #old.member + 1)
    elseif data and not is_long then
      try('HDEL', data_key(name), id)
    end
  end
  if is_long then call('HSET', data_key(name), id, data) end
  local place, head = sortable(tier) .. sortable(at), format(HEAD, load, count)
  local fields = digits(weight) .. ' ' .. history .. ' ' .. owner
  local member = 'i' .. id .. '\0' .. place .. fields
  local whole = data and not is_long and place .. id .. '\0' .. fields .. '\0' .. data
    or place .. id .. '\0' .. fields
  if head == name.head then  -- It stays, since a script may not create a key while its slot moves.
    call('ZREM', key, old.member, old.whole)
    call('ZADD', key, '0', whole, '0', member)
  else
    if old then call('ZREM', key, old.member, old.whole) end
    -- The longest comes first, or Redis would make a compact set and then convert it.
    call('ZADD', key, '0', whole, '0', member, '0', head)
    if name.head then call('ZREM', key, name.head) end
  end
  name.load, name.count, name.head, name.first = load, count, head, count == 1 and whole or nil
  name.rows[id] = {
    member = member, whole = whole, place = place,
    weight = weight, history = history, owner = owner,
  }
end

-- Keeps two sorted sets: all names, and the records by a time that is not after their first end.
-- A name must work even if those two are damaged, hence the pcall.
local function close(name)
  local has_rows = name.count > 0
  if not root or (has_rows == name.listed and not name.sooner) then return end
  local member = sub(name.key, #root + 1)
  if has_rows then
    if not name.listed then try('ZADD', root .. 'names', '0', member) end
    if name.sooner then try('ZADD', root .. 'ends', digits(name.soonest), member) end
  elseif name.listed then
    try('ZREM', root .. 'names', member)
    if name.soonest then try('ZREM', root .. 'ends', member) end
  end
  name.listed, name.sooner = has_rows, nil
end

local function has_ended_rows(name)
  return name.soonest and name.soonest <= now
end

-- Deletes as many of them as the budget allows.
local function drop_ended_rows(name)
  if budget <= 0 then return end
  local future = '(' .. ZERO .. sortable(now + 1)
  local ended = call('ZRANGEBYLEX', name.key, '[-', future, 'LIMIT', '0', digits(budget))
  local members, load = {}, 0
  for i, member in ipairs(ended) do
    local id, fields, weight, data = match(member, '^(%Z*)%z((%S+)%Z*)(%z?)', 35)
    members[2 * i - 1], members[2 * i] = member, 'i' .. id .. '\0' .. sub(member, 1, 34) .. fields
    load = load + weight
    if data == '' and root then try('HDEL', data_key(name), id) end
  end
  shrink(name, load, #ended, unpack(members))
  budget, name.rows = budget - #ended, {}
  name.first = name.count > 0 and call('ZRANGE', name.key, '1', '1')[1] or nil
  name.soonest = name.first and end_of(name.first) or math.huge
  close(name)
end

-- Looks at up to this many records that may have ended. Returns whether there may be more.
local function purge(most)
  local ends = root .. 'ends'
  local members = call('ZRANGEBYSCORE', ends, '-inf', digits(now), 'LIMIT', '0', digits(most))
  for _, member in ipairs(members) do
    local name = open(root .. member)
    if name and has_ended_rows(name) and not pcall(drop_ended_rows, name) then name = nil end
    call('ZREM', ends, member)
    if name and name.count > 0 then
      call('ZADD', ends, digits(name.soonest), member)
    elseif name then
      try('ZREM', root .. 'names', member)
    end
  end
  return #members == most or budget <= 0
end
