-- The lease operations of a Redlock node. ARGV[1] names the operation.
-- The rules for leases, and their format, are the same as in _record.py.

local operation = ARGV[1]
local clock = redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

-- Lua's own conversion would round a number of this size.
local function digits(number)
  return string.format('%.0f', number)
end

local function is_time(value)
  return type(value) == 'number' and value >= 0 and value < 1e14
end

local function is_fence(value)
  return type(value) == 'string' and value:find('^%d+$')
end

local function is_lease(lease)
  return type(lease) == 'table' and type(lease.owner) == 'string' and type(lease.tag) == 'string'
    and is_time(lease.expires) and is_time(lease.hold)
    and (lease.vote or type(lease.info) == 'string' and is_time(lease.since) and is_fence(lease.fence))
end

-- Returns the leases that have not ended, and the last fence.
-- If the record can't be read, returns nil and the reason.
local function try_load(key)
  local text = redis.pcall('GET', key)
  if not text then return {}, 0 end
  if type(text) == 'table' then
    if text.err:find('WRONGTYPE') then return nil, 'it has the wrong Redis type' end
    error(text.err, 0)
  end
  local decoded, record = pcall(cjson.decode, text)
  if not decoded then return nil, 'it is not JSON' end
  local wrong_shape = 'it is not a lease record'
  if type(record) ~= 'table' or record.v == nil then return nil, wrong_shape end
  if record.v ~= 1 then return nil, 'its format is not known; upgrade celery-dlock' end
  if type(record.leases) ~= 'table' or not is_fence(record.fence) then return nil, wrong_shape end
  if #record.leases == 0 and next(record.leases) then return nil, wrong_shape end
  local live = {}
  for _, lease in ipairs(record.leases) do
    if not is_lease(lease) then return nil, wrong_shape end
    if lease.expires > now or lease.hold > now then live[#live + 1] = lease end
  end
  return live, record.fence
end

-- errors.py looks for UNREADABLE(...) in the message.
local function load(key)
  local leases, fence_or_reason = try_load(key)
  if not leases then error('UNREADABLE(' .. fence_or_reason .. ')', 0) end
  return leases, fence_or_reason
end

-- At maxmemory Redis refuses SET, unless the script has written already. It never refuses PEXPIRE.
-- So with `even_if_full` a holder can still renew and release, while new leases are refused.
local function save(key, leases, fence, even_if_full)
  local last = now
  for _, lease in ipairs(leases) do last = math.max(last, lease.expires, lease.hold) end
  if last == now then return redis.call('DEL', key) end
  local text = cjson.encode({v = 1, fence = fence, leases = leases})
  local ttl = math.ceil(last - now + 1)
  if even_if_full then redis.pcall('PEXPIRE', key, ttl) end
  redis.call('SET', key, text, 'PX', ttl)
end

local function running(leases, member, value)
  for _, lease in ipairs(leases) do
    if lease[member] == value and lease.expires > now then return lease end
  end
end

-- KEYS: the record. Returns bits: 1 held, 2 kept.
if operation == 'release' then
  local owner, keep_hold, unless_contested = ARGV[2], ARGV[3]:match('(.)(.)')
  local leases, fence = load(KEYS[1])
  local bits = 0
  for index, lease in ipairs(leases) do
    if lease.owner == owner then
      if lease.expires > now then
        if lease.contested and unless_contested == '1' then return 3 end
        bits = 1
      end
      lease.expires = 0
      if keep_hold ~= '1' or lease.hold <= now then table.remove(leases, index) end
      save(KEYS[1], leases, fence, true)
      break
    end
  end
  return bits
end

-- KEYS: records. ARGV: an owner and a TTL for each.
-- Returns for each the lease's fence, '' if it is not running, or {reason} if it can't be read.
if operation == 'renew' then
  local answers = {}
  for i, key in ipairs(KEYS) do
    local leases, fence_or_reason = try_load(key)
    local mine = leases and running(leases, 'owner', ARGV[2 * i])
    if mine then
      mine.expires = math.max(mine.expires, now + ARGV[2 * i + 1])
      mine.renewed = true
      save(key, leases, fence_or_reason, true)
    end
    answers[i] = leases and (mine and mine.fence or '') or {fence_or_reason}
  end
  return answers
end

-- KEYS: records.
if operation == 'inspect' then
  local records = {}
  for i, key in ipairs(KEYS) do records[i] = load(key) end
  return cjson.encode({now = now, records = records})
end
