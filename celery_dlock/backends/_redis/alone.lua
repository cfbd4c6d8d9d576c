-- The usual acquire and release, ahead of all else in the script: see Alone in _step.py.
-- KEYS: the record, the names that must be empty, the root and the last stamp.
-- It writes what rows.lua would. In any other case it goes on, as the step that it stands for.
-- ARGV: Put or Delete, the id, the owner, the data, its time, and on a cluster 'unless old'.

-- On a cluster: see old_slots.py.
if ARGV[1] == 'unless old' or ARGV[6] == 'unless old' then
  local note = redis.pcall('GET', KEYS[#KEYS - 1] .. 'old')
  if note ~= 'none' then
    local clock = redis.call('TIME')
    return {'maybe old', (tonumber(note) or 0) <= clock[1] * 1000000 + clock[2] and 1 or 0}
  end
end

if ARGV[1] == 'Put' then
  local call, key, root = redis.call, KEYS[1], KEYS[#KEYS - 1]
  if call('EXISTS', unpack(KEYS, 1, #KEYS - 2)) == 0 then
    local clock = call('TIME')
    local now = clock[1] * 1000000 + clock[2]
    local stamp = math.max(now, (tonumber(redis.pcall('GET', KEYS[#KEYS])) or 0) + 1)
    local last, at = string.format('%d', stamp), string.format('%017d', now + ARGV[5])
    -- One in a hundred takes the long way, which also deletes records that have ended. So do all
    -- where %d has only 32 bits.
    if stamp % 100 > 0 and #last > 11 and not redis.pcall('SET', KEYS[#KEYS], last).err then
      local id, place, name = ARGV[2], '00000000000000000' .. at, key:sub(#root + 1)
      local since = stamp == now and last or string.format('%d', now)
      local fields = '1 ' .. last .. ' ' .. since .. ' 0 ' .. ARGV[3]
      local whole = place .. id .. '\0' .. fields .. '\0' .. ARGV[4]
      call('ZADD', key, '0', whole, '0', '#1 1', '0', 'i' .. id .. '\0' .. place .. fields)
      redis.pcall('ZADD', root .. 'names', '0', name)
      redis.pcall('ZADD', root .. 'ends', at, name)
      return stamp
    end
  end
elseif ARGV[1] == 'Delete' then
  local call, key, root = redis.call, KEYS[1], KEYS[#KEYS - 1]
  local front = redis.pcall('ZRANGE', key, '0', '1')
  if front[1] == '#1 1' and call('EXISTS', unpack(KEYS, 2, #KEYS - 2)) == 0 then
    local clock = call('TIME')
    local now = clock[1] * 1000000 + clock[2]
    local id, owner = (front[2] or ''):match('^(%Z*)%z%S+ %S+ %S+ %S (%Z*)%z', 35)
    if id == ARGV[2] and owner == ARGV[3] and (tonumber(front[2]:sub(18, 34)) or 0) > now then
      call('DEL', key)
      redis.pcall('ZREM', root .. 'names', key:sub(#root + 1))
      redis.pcall('ZREM', root .. 'ends', key:sub(#root + 1))
      return now
    end
  end
end

