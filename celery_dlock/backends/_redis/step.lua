
-- Carries out a step, as _rows.py does. encoding.py has the other half.
-- ARGV: the operation, the step as JSON, and each long data.
-- A script that fails is not rolled back. So all that can fail comes before the first change.

-- While a slot moves, a renewal comes with only its record's key, and may touch no other.
if operation == 'alone' then root = nil end

local function step_of_alone()
  local _, id, owner, data, at = unpack(ARGV)
  local is_put, guards, reads = operation == 'Put', {}, {}
  for index = 1, #KEYS - 2 do
    guards[index] = (is_put or index > 1) and {index, 0, 0, 'Load'} or {1, id, owner, 'Has'}
    reads[index] = {index, '', 3, 0, -1}
  end
  local change = {1, id, owner, data, tonumber(at), 'now', 1, 0, 'Put'}
  return {{guards, {is_put and change or {1, id, owner, 'Delete'}}}, reads, {}}
end

-- Guards and changes alternate in `batches`. Each has its name's index, its fields, and its kind.
local is_alone = operation == 'Put' or operation == 'Delete'
local batches, reads, with_long_data = unpack(is_alone and step_of_alone() or cjson.decode(ARGV[2]))
local names, since = {}, digits(now)
-- The present batch's stamp, and the history of the rows that it creates.
local stamp, new_history, refusal

local function owned(name, id, owner)
  local row = get(name, id)
  return row and (owner == '' or owner == row.owner) and row
end

local function ends_or_extends_a_row()
  for number = 2, #batches, 2 do
    for _, change in ipairs(batches[number]) do
      local may_go_on = change[#change] == 'Delete' or change[#change] == 'Extend'
      if may_go_on and owned(names[change[1]], change[2], change[3]) then return true end
    end
  end
end

-- At maxmemory Redis refuses SET and ZADD, unless the script has written already. A step that ends
-- or extends a row goes on all the same, so that holders can renew and release.
local function start_writing()
  stamp = math.max(now - 1, last_stamp())
  local last = digits(stamp + #batches / 2)
  local reply = root and try('SET', stamp_key, last)
  if reply and not reply.err then return end
  if reply and not search(reply.err, 'OOM') then error(reply.err, 0) end
  call('ZREM', KEYS[1], '')
  if reply then call('SET', stamp_key, last) end
  refusal = not ends_or_extends_a_row() and reply
end

local function holds(guard)
  local kind, name, id = guard[#guard], names[guard[1]], guard[2]
  if kind == 'Has' then return owned(name, id, guard[3]) end
  if kind == 'Load' then return guard[2] <= name.load and name.load <= guard[3] end
  if kind == 'Lacks' then return not get(name, id) end
  if kind == 'First' then
    local member = front(name, 1, guard[3])[1]
    return id == (member and id_of(member) or '')
  end
  local row = get(name, id)  -- EndsWithin
  return not row or end_of(row.place) <= now + guard[3]
end

-- Long data is given as its place in ARGV.
local function put(name, id, owner, history, weight, tier, at, data)
  if refusal then error(refusal.err, 0) end
  local is_long = type(data) == 'number'
  store(name, id, owner, history, weight, tier, at, is_long and ARGV[data] or data, is_long)
end

local function apply(change)
  local kind, name, id = change[#change], names[change[1]], change[2]
  if kind == 'Put' then
    local row, owner, base = get(name, id), change[3], change[6]
    local history = row and row.owner == owner and row.history or new_history
    local origin = base == 'now' and now or base == 'stamp' and stamp or 0
    put(name, id, owner, history, change[7], change[8], origin + change[5], change[4])
  elseif kind == 'Delete' then
    if owned(name, id, change[3]) then remove(name, id) end
  elseif kind == 'Extend' then
    local owner, micros, renews = unpack(change, 3)
    local row = owned(name, id, owner)
    if not row then return end
    local history = renews and sub(row.history, 1, -2) .. '1' or row.history
    put(name, id, row.owner, history, row.weight, 0, math.max(end_of(row.place), now + micros))
  elseif kind == 'Notify' then
    -- A user who may not publish can't subscribe either, and polls.
    try('PUBLISH', root .. 'wake-ups', id)
  else
    local blank = {owner = '', history = new_history, weight = 0, place = ZERO .. ZERO}
    if kind == 'Push' then
      local row, data, micros, lead = get(name, id) or blank, unpack(change, 3)
      local at = math.max(end_of(row.place), now + lead) + micros
      put(name, id, row.owner, row.history, row.weight, 0, at, data)
    else  -- Spend
      local weight, micros, grain = unpack(change, 2)
      local last = now - math.fmod(now, grain) + grain
      local row = get(name, digits(last)) or blank
      local at, data = math.max(end_of(row.place), last + micros), row == blank and '' or nil
      put(name, digits(last), row.owner, row.history, row.weight + weight, 0, at, data)
    end
  end
end

for index = 1, root and #KEYS - 2 or 1 do
  local name, reason = open(KEYS[index])
  if not name then
    local text = try('GET', KEYS[index])
    if type(text) == 'string' then return {'text', index, text, now} end
    return {'damaged', index, reason}
  end
  names[index] = name
end

for i = 1, #with_long_data do
  if type(try('HGET', data_key(names[with_long_data[i]]), '')) == 'table' then
    return {'damaged', with_long_data[i], 'it has the wrong Redis type'}
  end
end

for index = 1, #names do
  if has_ended_rows(names[index]) then
    if not stamp then start_writing() end
    drop_ended_rows(names[index])
    if has_ended_rows(names[index]) then return {'again'} end
  end
end

-- The time, and then each batch's stamp.
local stamps = {since}
for number = 1, #batches / 2 do
  local guards, changes, applies = batches[2 * number - 1], batches[2 * number], true
  for i = 1, #guards do
    applies = holds(guards[i])
    if not applies then break end
  end
  stamps[number + 1] = '0'
  if applies then
    if not stamp then start_writing() end
    stamp = stamp + 1
    stamps[number + 1] = digits(stamp)
    new_history = stamps[number + 1] .. ' ' .. since .. ' 0'
    for i = 1, #changes do apply(changes[i]) end
  end
end

local created = 0
for index = 1, stamp and #names or 0 do
  local name = names[index]
  if name.sooner and not name.listed then created = created + 1 end
  close(name)
end

-- One text, since a client parses that far sooner than nested lists. For each read that is made, it
-- has the head and the members. What is long follows it, since Lua is slow to join that.
local reply, parts, size = {''}, {table.concat(stamps, ' ')}, 1
for number = 1, #reads do
  local index, id, count, skip, when = unpack(reads[number])
  if when == 0 or (stamps[1 + (when > 0 and when or -when)] ~= '0') == (when > 0) then
    local name, members = names[index]
    if id == '' then
      members = front(name, count, skip)
    else
      local row = get(name, id)
      members = {row and whole(name, id, row) or nil}
    end
    local are_many = #members > 100
    if are_many then reply[#reply + 1] = members end
    size, parts[size + 1] = size + 1, are_many and name.head .. ' +' or name.head or '#'
    for i = 1, #members do
      local member = members[i]
      if not are_many then size, parts[size + 1] = size + 1, member end
      if not search(member, '\0', search(member, '\0', 35, true) + 1, true) then
        reply[#reply + 1] = call('HGET', data_key(name), id_of(member)) or ''
      end
    end
  else
    size, parts[size + 1] = size + 1, ''
  end
end
reply[1] = table.concat(parts, '\255')

-- Records that have ended go faster than new ones come, even where no worker calls purge.
if created > 0 then pcall(purge, is_alone and 200 or math.min(2 * created, 20)) end
return reply
