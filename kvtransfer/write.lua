-- One write by one worker. It also renews the worker's lease.
--
-- KEYS: workers, worker, holdings, cached (see records.py)
-- ARGV: id, version, lease in ms, record, then (operation, key, value) for each entry
--
-- With a record, the write replaces all that the worker wrote before. Without one, it applies only
-- on top of the version before it. So a write that is repeated, or lands late, changes nothing.
-- Returns the stored version and the sizes of holdings and cached.

local id, version, lease, record = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local stored = tonumber(redis.call('HGET', KEYS[2], 'version') or -1)

if record ~= '' and version > stored then
  redis.call('UNLINK', KEYS[3], KEYS[4])
  redis.call('HSET', KEYS[2], 'record', record)
elseif version ~= stored + 1 then
  return {stored, 0, 0}
end
redis.call('HSET', KEYS[2], 'version', ARGV[2])

for i = 5, #ARGV, 3 do
  local operation, key = ARGV[i], ARGV[i + 1]
  if operation == 'hold' then
    redis.call('HSET', KEYS[3], key, ARGV[i + 2])
  elseif operation == 'drop' then
    redis.call('HDEL', KEYS[3], key)
  elseif operation == 'cache' then
    redis.call('SADD', KEYS[4], key)
  else
    redis.call('SREM', KEYS[4], key)
  end
end

-- Only Redis's clock is read, so the workers' clocks need not agree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%.0f', now))
redis.call('ZADD', KEYS[1], string.format('%.0f', now + lease), id)
for i = 1, #KEYS do
  redis.call('PEXPIRE', KEYS[i], ARGV[3])
end
return {version, redis.call('HLEN', KEYS[3]), redis.call('SCARD', KEYS[4])}
