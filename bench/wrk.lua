-- For wrk.ts, which says what the arguments are.
local before, after, keys
local sent = 0

function init(args)
  local headers = { ['Content-Type'] = 'application/json', ['Idempotency-Key'] = args[2] .. '#' }
  before, after = wrk.format('POST', nil, headers, args[1]):match('^(.-)#(.*)$')
  keys = tonumber(args[3])
end

function request()
  sent = sent + 1
  return before .. string.format('%012d', sent % keys) .. after
end

function done(summary)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(summary.requests, summary.duration, errors)
end
