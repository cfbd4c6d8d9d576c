
-- One node's part in acquiring a Redlock lease. It is appended to leases.lua, which does the rest.
-- KEYS: the record, the highest fence that this node has heard of, and perhaps a record to read.
-- ARGV[2]: the claim as JSON, with its slot and a ballot. The ballot is the owner of its vote.

local claim = cjson.decode(ARGV[2])
local leases = load(KEYS[1])
local highest = tonumber(redis.call('GET', KEYS[2])) or 0

-- The leases that the claim would not end.
local rivals = {}
for _, lease in ipairs(leases) do
  local owner = lease.owner
  if owner ~= claim.owner and owner ~= claim.ballot and owner ~= claim.replacing then
    rivals[#rivals + 1] = lease
  end
end

local function has_room(counting_votes)
  local count = 0
  for _, lease in ipairs(rivals) do
    if counting_votes or not lease.vote then
      local same_tag = claim.tag ~= '' and lease.tag == claim.tag and lease.expires > now
      if same_tag or lease.slot == claim.slot then return false end
      count = count + 1
    end
  end
  return count < claim.limit
end

-- In milliseconds. It is rounded down, since the server knows its start only to the second.
local function uptime()
  local info = redis.pcall('INFO', 'server')
  if type(info) ~= 'string' then error('Redlock may not run INFO', 0) end
  local whole = string.match(info, 'uptime_in_seconds:(%-?%d+)')
  return (whole - 1) * 1000 + now % 1000
end

local function answer(report)
  report.now, report.records = now, {leases, KEYS[3] and load(KEYS[3]) or {}}
  return cjson.encode(report)
end

if operation == 'vote' then
  local young = claim.quarantine > 0 and uptime() < claim.quarantine
  local same_tag = false
  if claim.tag ~= '' and not running(leases, 'owner', claim.owner) then
    for _, lease in ipairs(leases) do
      if lease.tag == claim.tag and lease.owner ~= claim.ballot and lease.expires > now then
        lease.contested, same_tag = true, true
      end
    end
  end
  local agreed = not young and not same_tag and has_room(true)
  if agreed and not running(leases, 'owner', claim.ballot) then
    leases[#leases + 1] = {
      owner = claim.ballot, tag = claim.tag, slot = claim.slot, vote = true,
      expires = now + claim.vote_ttl, hold = 0,
    }
  end
  if agreed or same_tag then save(KEYS[1], leases, '0') end
  local fence = digits(math.max(highest + 1, micros))
  return answer({agreed = agreed, young = young, fence = fence})
end

if operation == 'confirm' then
  local fence = ARGV[3]
  if tonumber(fence) > highest then redis.call('SET', KEYS[2], fence) end
  local vote, mine = running(leases, 'owner', claim.ballot), running(leases, 'owner', claim.owner)
  if mine and mine.fence == fence then
    mine.expires = math.max(mine.expires, now + claim.ttl)
  elseif has_room(false) then
    -- A node that did not vote for it gets a copy, so that the lease survives the loss of others.
    mine = {
      owner = claim.owner, info = claim.info, tag = claim.tag, slot = claim.slot, fence = fence,
      since = now, expires = now + claim.ttl, hold = claim.hold > 0 and now + claim.hold or 0,
      contested = vote and vote.contested, copy = not vote,
    }
  else
    return answer({agreed = false})
  end
  rivals[#rivals + 1] = mine
  save(KEYS[1], rivals, '0')
  return answer({agreed = not mine.copy})
end
