
-- Carries out a step, as _rows.py does. encoding.py has the other half.
-- ARGV: the operation, the step as JSON, and each long data.
-- A script that fails is not rolled back. So all that can fail comes before the first change.

-- While a slot moves, a renewal comes with only its record's key, and may touch no other.
if operation == 'alone' then root = nil end

local function step_of_alone()
  local _, id, owner, data, at = unpack(ARGV)
  local is_put, guards, reads = operation == 'Put', {}, {}
  for index = 1, #KEYS - 2 do
    guards[index] = (is_put or index > 1) and {'Load', index, 0, 0} or {'Has', 1, id, owner}
    reads[index] = {index, '', 3, 0, -1}
  end
  return {{{guards, {{operation, 1, id, owner, data, tonumber(at), 'now', 1, 0}}}}, reads}
end

local is_alone = operation == 'Put' or operation == 'Delete'
local batches, reads = unpack(is_alone and step_of_alone() or cjson.decode(ARGV[2]))
local names, notified = {}, {}
local stamp = math.max(now - 1, last_stamp())
local is_writing, refusal

local function owned(name, id, owner)
  local row = get(name, id)
  return row and (owner == '' or owner == row.owner) and row
end

local function ends_or_extends_a_row()
  for _, batch in ipairs(batches) do
    for _, change in ipairs(batch[2]) do
      local kind, index, id, owner = unpack(change)
      local may_go_on = kind == 'Delete' or kind == 'Extend'
      if may_go_on and owned(names[index], id, owner) then return true end
    end
  end
end

-- At maxmemory Redis refuses SET and ZADD, unless the script has written already. A step that ends
-- or extends a row goes on all the same, so that holders can renew and release.
local function start_writing()
  if is_writing then return end
  is_writing = true
  local last = format('%.0f', stamp + #batches)
  local reply = root and redis.pcall('SET', stamp_key, last)
  if reply and not reply.err then return end
  if reply and not reply.err:find('OOM') then error(reply.err, 0) end
  call('ZREM', KEYS[1], '')
  if reply then call('SET', stamp_key, last) end
  refusal = not ends_or_extends_a_row() and reply
end

local function new_row(owner, weight)
  return {
    owner = owner, weight = weight, at = 0,
    stamp = format('%.0f', stamp), since = format('%.0f', now), renewed = '0',
  }
end

-- Stores the row with another time and weight. Long data is given as its place in ARGV.
local function put(name, id, row, at, weight, tier, data)
  if refusal then error(refusal.err, 0) end
  local changed = {
    owner = row.owner, weight = weight, at = at,
    stamp = row.stamp, since = row.since, renewed = row.renewed,
  }
  local is_long = type(data) == 'number'
  store(name, id, changed, tier, is_long and ARGV[data] or data, is_long)
end

local run = {}

run.Has = owned

function run.Lacks(name, id) return not get(name, id) end

function run.Load(name, least, most) return least <= name.load and name.load <= most end

function run.First(name, id, skip)
  local member = front(name, 1, skip)[1]
  return id == (member and id_of(member) or '')
end

function run.EndsWithin(name, id, micros)
  local row = get(name, id)
  return not row or row.at <= now + micros
end

function run.Put(name, id, owner, data, at, base, weight, tier)
  local row = get(name, id)
  if not row or row.owner ~= owner then row = new_row(owner) end
  local origin = base == 'now' and now or base == 'stamp' and stamp or 0
  put(name, id, row, origin + at, weight, tier, data)
end

function run.Delete(name, id, owner)
  if owned(name, id, owner) then remove(name, id) end
end

function run.Extend(name, id, owner, micros, renews)
  local row = owned(name, id, owner)
  if not row then return end
  if renews then row.renewed = '1' end
  put(name, id, row, math.max(row.at, now + micros), row.weight, 0)
end

function run.Push(name, id, data, micros, lead)
  local row = get(name, id) or new_row('', 0)
  put(name, id, row, math.max(row.at, now + lead) + micros, row.weight, 0, data)
end

function run.Spend(name, weight, micros, grain)
  local last = now - math.fmod(now, grain) + grain
  local id = format('%.0f', last)
  local old = get(name, id)
  local row = old or new_row('', 0)
  put(name, id, row, math.max(row.at, last + micros), row.weight + weight, 0, not old and '' or nil)
end

function run.Notify(_, id) notified[#notified + 1] = id end

-- On a cluster: see old_slots.py.
if operation == 'unless old' then
  local note = redis.pcall('GET', root .. 'old')
  if note ~= 'none' then return {'maybe old', (tonumber(note) or 0) <= now and 1 or 0} end
end

for index = 1, root and #KEYS - 2 or 1 do
  local key = KEYS[index]
  local name, reason = open(key)
  if not name then
    local text = redis.pcall('GET', key)
    if type(text) == 'string' then return {'text', index, text, now} end
    return {'damaged', index, reason}
  end
  if #ARGV > 2 and not is_alone and type(redis.pcall('HGET', data_key(name), '')) == 'table' then
    return {'damaged', index, 'it has the wrong Redis type'}
  end
  names[index] = name
end

for _, name in ipairs(names) do
  if has_ended_rows(name) then
    start_writing()
    drop_ended_rows(name)
    if has_ended_rows(name) then return {'again'} end
  end
end

local stamps = {}
for number, batch in ipairs(batches) do
  local applies = true
  for _, guard in ipairs(batch[1]) do
    applies = run[guard[1]](names[guard[2]], unpack(guard, 3))
    if not applies then break end
  end
  if applies then
    start_writing()
    stamp = stamp + 1
    for _, change in ipairs(batch[2]) do run[change[1]](names[change[2]], unpack(change, 3)) end
  end
  stamps[number] = applies and format('%.0f', stamp) or '0'
end

local created = 0
for _, name in ipairs(names) do
  if name.changed then
    if name.is_record and not name.listed then created = created + 1 end
    close(name)
  end
end

-- A user who may not publish can't subscribe either, and polls.
for _, id in ipairs(notified) do redis.pcall('PUBLISH', root .. 'wake-ups', id) end

-- One text, since a client parses that far sooner than nested lists. What is long follows it,
-- since Lua is slow to join that.
local reply, parts = {''}, {format('%.0f ', now) .. table.concat(stamps, ' ')}
for number, read in ipairs(reads) do
  local index, id, count, skip, when = unpack(read)
  local name, part = names[index], ''
  if when == 0 or (stamps[math.abs(when)] ~= '0') == (when > 0) then
    local row = id ~= '' and get(name, id)
    local members = row and {whole(name, id, row)} or id == '' and front(name, count, skip) or {}
    local are_many = #members > 100
    if are_many then reply[#reply + 1] = members end
    for _, member in ipairs(members) do
      if not member:find('\0', member:find('\0', 35, true) + 1, true) then
        reply[#reply + 1] = call('HGET', data_key(name), id_of(member)) or ''
      end
    end
    part = format('%.0f\254', name.load) .. (are_many and '+' or table.concat(members, '\254'))
  end
  parts[number + 1] = part
end
reply[1] = table.concat(parts, '\255')

-- Records that have ended go faster than new ones come, even where no worker calls purge.
if created > 0 then pcall(purge, is_alone and 200 or math.min(2 * created, 20)) end
return reply
