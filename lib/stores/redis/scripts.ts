// The store's Lua scripts, and how to read their replies. Each acts on one key, so that a Cluster or
// a proxy can route it.
//
// A key's value is a letter (r: running, t: running after a takeover, c: completed), the token, a
// space, the fingerprint, a space, and then the record or, until there is one, the ttl. An
// unfinished key expires one ttl after its lease does, so its PTTL tells whether that has lapsed.
import { hash } from 'node:crypto';
import { refuse } from '../../errors.js';
import type { Claim, ClaimResult, StoreEntry } from '../../engine/store.js';

export interface Script {
  readonly source: string;
  readonly sha: string;
}

export function defineScript(source: string): Script {
  return { source, sha: hash('sha1', source) };
}

const NO = 0;
const YES = 1;
const TAKEN_OVER = 2;
const UNREADABLE = -1;

/** Bytes. A record this small may take Redis past `maxmemory`, since its work would otherwise run again. */
const MAX_RECORD_WHEN_FULL = 1024;

/** Defines `parse`, which gives nothing for a value that is not ours, and `stateOf`. */
export const PARSE = `
local function parse(value)
  local letter, token, fingerprint, rest = string.match(value, '^([rtc])(%S*) (%S*) ()')
  local ttl = letter and letter ~= 'c' and tonumber(string.sub(value, rest))
  if letter == 'c' or ttl then
    return { letter = letter, token = token, fingerprint = fingerprint, ttl = ttl }
  end
end

local function stateOf(key, found)
  if found.letter == 'c' then return 'completed' end
  return redis.call('PTTL', key) > found.ttl and 'running' or 'abandoned'
end`;

/** Reads the key into `found`, which is false if it is absent. Ends the script on a foreign value. */
const READ = `${PARSE}
local key = KEYS[1]
local value = redis.pcall('GET', key)
if value and value.err then return string.find(value.err, 'WRONGTYPE') and ${UNREADABLE} or value end
local found = value and parse(value)
if value and not found then return ${UNREADABLE} end

-- The reply that readEntry() takes: the state's first letter, the fingerprint and any record.
local function entry(state)
  if state == 'completed' then return value end
  return string.sub(state, 1, 1) .. ' ' .. found.fingerprint .. ' '
end`;

/** Also reads the first argument, which comes from `claimArgument`. */
const READ_WITH_CLAIM = `${READ}
local token, fingerprint, ttl, leaseAndTtl = string.match(ARGV[1], '^(%S*) (%S*) (%S*) (%S*)$')
local isOurs = found and found.token == token and found.fingerprint == fingerprint

local function write(letter, owner, rest, expiry)
  local text = letter .. owner .. ' ' .. fingerprint .. ' ' .. rest
  if not redis.pcall('SET', key, text, 'PX', expiry).err then return end
  -- A full Redis lets a script go on once it has written. So work that has begun can still end.
  if isOurs and #rest <= ${MAX_RECORD_WHEN_FULL} then
    redis.pcall('PEXPIRE', key, redis.call('PTTL', key) + 1)
  end
  redis.call('SET', key, text, 'PX', expiry)
end`;

/** A second argument allows a takeover. */
export const CLAIM = defineScript(`${READ_WITH_CLAIM}
local function acquire(letter)
  write(letter, token, ttl, leaseAndTtl)
  return letter == 't' and ${TAKEN_OVER} or ${YES}
end

if not found then return acquire('r') end
local state = stateOf(key, found)
if isOurs and state ~= 'completed' then return acquire(found.letter) end
if state == 'abandoned' and ARGV[2] and found.fingerprint == fingerprint then return acquire('t') end
return entry(state)`);

export const RENEW = defineScript(`${READ_WITH_CLAIM}
if not isOurs then return ${NO} end
if found.letter ~= 'c' then write(found.letter, token, ttl, leaseAndTtl) end
return ${YES}`);

/** The second argument is the record. */
export const COMPLETE = defineScript(`${READ_WITH_CLAIM}
if found and not isOurs then return ${NO} end
write('c', token, ARGV[2], ttl)
return ${YES}`);

export const RELEASE = defineScript(`${READ_WITH_CLAIM}
if not isOurs or found.letter == 'c' then return ${NO} end
if found.letter == 'r' then return redis.call('DEL', key) end
-- Abandoned again: it has no token, and no lease is left in its expiry.
write('t', '', ttl, ttl)
return ${YES}`);

/** Takes the old record, the new one, a token and a ttl. An empty token or ttl keeps the key's own. */
export const REPLACE_RECORD = defineScript(`${READ}
local function completed(token, record) return 'c' .. token .. ' ' .. found.fingerprint .. ' ' .. record end
if not found or value ~= completed(found.token, ARGV[1]) then return ${NO} end
local expiry = ARGV[4] ~= '' and ARGV[4] or string.format('%d', math.max(1, redis.call('PTTL', key)))
-- A full Redis lets a script go on once it has written.
redis.call('PEXPIRE', key, expiry)
redis.call('SET', key, completed(ARGV[3] ~= '' and ARGV[3] or found.token, ARGV[2]), 'PX', expiry)
return ${YES}`);

export const GET = defineScript(`${READ}
return found and entry(stateOf(key, found)) or ${NO}`);

/** Reads the key's letter and token. That is empty for a foreign value, and spaces, which no token has, for an absent key. */
const READ_HEAD = `
local value = redis.pcall('GET', KEYS[1])
local head = not value and '  ' or not value.err and string.match(value, '^([rtc]%S*) ') or ''`;

export const HEAD = defineScript(`${READ_HEAD}
return head`);

/** Takes a state and a token. */
export const DELETE_IF = defineScript(`${READ}
if not found or stateOf(key, found) ~= ARGV[1] then return ${NO} end
if ARGV[2] ~= found.token then return ${NO} end
return redis.call('DEL', key)`);

/** Takes what `HEAD` gave. */
export const DELETE = defineScript(`${READ_HEAD}
if ARGV[1] ~= head then return ${NO} end
return redis.call('DEL', KEYS[1])`);

export const TIME_LEFT = defineScript(`return redis.call('PTTL', KEYS[1])`);

/** One argument for the whole claim, since each argument costs the client more than Lua's match. */
export function claimArgument({ token, fingerprint, lease, ttl }: Claim): Buffer {
  return hideFromTraces(Buffer.from(`${token} ${fingerprint} ${ttl} ${Math.floor(lease + ttl)}`));
}

/**
 * Tracers turn a script's arguments into text for a span, which would then hold a stored response.
 * A client sends a Buffer's bytes, and never asks for its text. This changes the Buffer that it is given.
 */
export function hideFromTraces(argument: Buffer): Buffer {
  argument.toString = placeholder;
  return argument;
}

function placeholder(): string {
  return '?';
}

/** Whether a script's reply says that it took effect. */
export function isYes(reply: unknown): boolean {
  return !Buffer.isBuffer(reply) && Number(reply) > NO;
}

/** Throws on anything else, such as a record that the client has decoded to text: it would pass for "acquired". */
export function readReply(reply: unknown): Buffer | number {
  if (Buffer.isBuffer(reply)) return reply;
  // A number is text under ioredis's `stringNumbers`.
  const code = typeof reply === 'string' && /^-?\d$/.test(reply) ? Number(reply) : reply;
  if (code === UNREADABLE) throw refuse.unreadable('Redis holds something else under it');
  if (typeof code === 'number') return code;
  throw new Error(
    'The Redis client gave a reply that is neither a Buffer nor a number. ' +
      'Give RedisStore a plain client, with no wrapper that changes replies.',
  );
}

export function readClaimResult(reply: Buffer | number): ClaimResult {
  return readEntry(reply) ?? { state: 'acquired', takeover: reply === TAKEN_OVER };
}

const SPACE = 0x20;
const STATES = { c: 'completed', r: 'running', a: 'abandoned' } as const;

export function readEntry(reply: Buffer | number): StoreEntry | undefined {
  if (typeof reply === 'number') return undefined;
  const start = reply.indexOf(SPACE) + 1;
  const end = reply.indexOf(SPACE, start);
  const fingerprint = reply.toString('latin1', start, end);
  const state = STATES[String.fromCharCode(reply.readUInt8(0)) as keyof typeof STATES];
  return state === 'completed'
    ? { state, fingerprint, record: reply.subarray(end + 1) }
    : { state, fingerprint };
}
