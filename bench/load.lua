-- wrk's script. Its arguments are the keys' prefix, and how many keys to go round (0: always a new one).
local prefix, cycle, before, after
local sent = 0

function init(args)
  prefix, cycle = args[1], tonumber(args[2])
  local headers = { ['Content-Type'] = 'application/json', ['Idempotency-Key'] = '@' }
  local template = wrk.format('POST', nil, headers, '{"item":"book","quantity":1,"note":"for the benchmark"}')
  before, after = template:match('^(.-)@(.*)$')
end

function request()
  sent = sent + 1
  return before .. string.format('%s-%012d', prefix, cycle > 0 and sent % cycle or sent) .. after
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests":%d,"seconds":%f,"p99":%f,"failures":%d}', summary.requests, summary.duration / 1e6,
    latency:percentile(99) / 1000, errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
