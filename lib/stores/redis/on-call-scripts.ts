/**
 * Scripts that are seldom run. They are apart from the main one, which every request pays for, and
 * read the values that it describes.
 */

/** A few milliseconds of Redis's time. */
const KEYS_PER_PAGE = 500;
/** Several times a token and a fingerprint, so a listing never copies a large record. */
const HEAD_BYTES = 256;

/** Gives a key's state, its token and its PTTL, or nothing for a value that is not ours. */
const READ = `
local function read(key, value)
  local letter, token, rest = string.match(value, '^([rtc])(%S*) %S* ()')
  if not letter then return end
  local left = redis.call('PTTL', key)
  if letter == 'c' then return 'completed', token, left end
  local keptFor = tonumber(string.sub(value, rest))
  if keptFor then return left > keptFor and 'running' or 'abandoned', token, left end
end`;

/** Takes a state, and perhaps a token. Replies as the main script does: 1, 0, or -1 for a foreign value. */
export const DELETE_IF = `${READ}
local value = redis.pcall('GET', KEYS[1])
if not value then return 0 end
if value.err then return string.find(value.err, 'WRONGTYPE') and -1 or value end
local state, token = read(KEYS[1], value)
if not state then return -1 end
if state ~= ARGV[1] or token ~= (ARGV[2] or token) then return 0 end
return redis.call('DEL', KEYS[1])`;

export const TIME_LEFT = `return redis.call('PTTL', KEYS[1])`;

/** Shows a key as Redis sees it, with the client's `keyPrefix`. */
export const FULL_NAME = 'return KEYS[1]';

/**
 * Takes a cursor, a pattern and how many bytes to cut from each key. Replies with lines of text,
 * which every client hands over alike: the server's id and the next cursor, and then for each key
 * its name, its state and its PTTL.
 */
export const PAGE = `${READ}
local server = string.match(redis.call('INFO', 'server'), 'run_id:(%S+)')
local page = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ${KEYS_PER_PAGE}, 'TYPE', 'string')
local lines = { server .. ' ' .. page[1] }
for _, key in ipairs(page[2]) do
  local name = string.match(key, '^[!-~]+$', ARGV[3] + 1)
  if name then
    local state, _, left = read(key, redis.call('GETRANGE', key, '0', '${HEAD_BYTES - 1}'))
    if state and left > 0 then lines[#lines + 1] = string.format('%s %s %d', name, state, left) end
  end
end
return table.concat(lines, '\\n')`;
