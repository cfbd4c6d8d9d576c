
-- What is done with rows outside of steps.

if operation == 'purge' then return purge(200) and 1 or 0 end

-- ARGV: a count, and ranges of the set of names. Returns how many ranges it has finished, and each
-- member with its load, or the reason why it can't be read, or '' if it is gone.
if operation == 'names' then
  local most, finished, found = tonumber(ARGV[2]), 0, {}
  for at = 3, #ARGV, 2 do
    local from, to = ARGV[at], ARGV[at + 1]
    local more = call('ZRANGEBYLEX', root .. 'names', from, to, 'LIMIT', 0, most - #found)
    for _, member in ipairs(more) do found[#found + 1] = member end
    if #found == most then break end
    finished = finished + 1
  end
  for i, member in ipairs(found) do
    local name, reason = open(root .. member)
    found[i] = {member, reason or name.count > 0 and name.load or ''}
    if name and name.count == 0 then try('ZREM', root .. 'names', member) end
  end
  return {finished, found}
end

-- ARGV: 'none', or the time from now until the next search. See old_slots.py.
if operation == 'note' then
  return call('SET', root .. 'old', ARGV[2] == 'none' and 'none' or digits(now + ARGV[2]))
end

-- Stores the rows of an old record. ARGV: its text, or '' if it is in another slot; its last fence;
-- the rows as JSON.
if operation == 'convert' then
  if ARGV[2] ~= '' then
    if try('GET', KEYS[1]) ~= ARGV[2] then return end
    call('DEL', KEYS[1])
  end
  local name, reason = open(KEYS[1])
  if not name then error('UNREADABLE(' .. reason .. ')', 0) end
  if tonumber(ARGV[3]) > last_stamp() then call('SET', stamp_key, ARGV[3]) end
  for _, fields in ipairs(cjson.decode(ARGV[4])) do
    local id, owner, data, weight, tier, at, stamp, since, renewed = unpack(fields)
    local history = digits(stamp) .. ' ' .. digits(since) .. (renewed and ' 1' or ' 0')
    local present = get(name, id)
    if not present or end_of(present.place) < at then
      store(name, id, owner, history, weight, tier, at, data)
    end
  end
  close(name)
end
