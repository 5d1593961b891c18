import { hash } from 'node:crypto';
import type { ClaimResult, StoreEntry } from '../../core/engine/store.js';

const NO = 0;
const YES = 1;
const TAKEN_OVER = 2;
const UNREADABLE = -1;

/**
 * One script does every operation, for any number of keys, with six arguments for each.
 *
 * A key's value is a letter (r: running, t: running after a takeover, c: completed), the token, a
 * space, the fingerprint, a space, and then the record or, until there is one, the ttl. An
 * unfinished key expires one ttl after its lease does, so its PTTL tells whether that has lapsed.
 */
export const SCRIPT = `
local NO, YES, TAKEN_OVER, UNREADABLE = ${NO}, ${YES}, ${TAKEN_OVER}, ${UNREADABLE}

local function run(key, operation, token, fingerprint, lease, ttl, extra)
  if operation == 'delete' then return redis.call('DEL', key) end

  local value = redis.pcall('GET', key)
  if type(value) == 'table' and not string.find(value.err, 'WRONGTYPE') then error(value) end
  local state, owner, held, rest
  if type(value) == 'string' then state, owner, held, rest = string.match(value, '^([rtc])(%S*) (%S*) ()') end
  if value and not state then return UNREADABLE end
  local isOurs = owner == token

  -- A full Redis lets a script go on once it has written. These add little or nothing to a key that is there.
  if isOurs and #KEYS == 1 and (operation == 'renew' or operation == 'release' or operation == 'squeeze') then
    redis.pcall('PEXPIRE', key, redis.call('PTTL', key) + 1)
  end

  local function hold(letter)
    local expiry = string.format('%d', lease + ttl)
    redis.call('SET', key, letter .. token .. ' ' .. fingerprint .. ' ' .. ttl, 'PX', expiry)
    return letter == 't' and TAKEN_OVER or YES
  end

  if operation == 'complete' or operation == 'squeeze' then
    if value and not isOurs then return NO end
    redis.call('SET', key, 'c' .. token .. ' ' .. fingerprint .. ' ' .. extra, 'PX', ttl)
    return YES
  end
  if not value then return operation == 'claim' and hold('r') or NO end

  if operation == 'renew' then
    if isOurs and state ~= 'c' then hold(state) end
    return isOurs and YES or NO
  end
  if operation == 'release' then
    if isOurs and state == 'r' then redis.call('DEL', key) end
    if isOurs and state == 't' then redis.call('SET', key, 't ' .. held .. ' ' .. ttl, 'PX', ttl) end
    return NO
  end

  if state == 'c' then return value end
  if operation == 'claim' and isOurs then return hold(state) end
  local keptFor = tonumber(string.sub(value, rest))
  if not keptFor then return UNREADABLE end
  if redis.call('PTTL', key) > keptFor then return 'r ' .. held .. ' ' end
  if operation == 'claim' and extra == 'may take over' and held == fingerprint then return hold('t') end
  return 'a ' .. held .. ' '
end

local replies = {}
for index, key in ipairs(KEYS) do
  replies[index] = run(key, unpack(ARGV, index * 6 - 5, index * 6))
end
return replies`;

export const SCRIPT_SHA = hash('sha1', SCRIPT);

/** `squeeze` is a `complete` that a full Redis takes too. */
export type Operation = 'claim' | 'renew' | 'complete' | 'squeeze' | 'release' | 'get' | 'delete';
export type Arguments = [
  Operation,
  token: string,
  fingerprint: string,
  lease: string,
  ttl: string,
  extra: string | Buffer,
];

/** A number is text under ioredis's `stringNumbers`. */
export type Reply = Buffer | number | string;

const SPACE = 0x20;
const STATES = { c: 'completed', r: 'running', a: 'abandoned' } as const;

/** Anything else, such as a record that the client has decoded to text, would pass for "acquired". */
export function isReply(reply: unknown): reply is Reply {
  if (typeof reply === 'string') return /^-?\d$/.test(reply);
  return typeof reply === 'number' || Buffer.isBuffer(reply);
}

export function isUnreadable(reply: Reply): boolean {
  return !Buffer.isBuffer(reply) && Number(reply) === UNREADABLE;
}

/** Whether the operation took effect. */
export function isYes(reply: Reply): boolean {
  return !Buffer.isBuffer(reply) && Number(reply) > NO;
}

export function claimResultOf(reply: Reply): ClaimResult {
  return entryOf(reply) ?? { state: 'acquired', takeover: Number(reply) === TAKEN_OVER };
}

export function entryOf(reply: Reply): StoreEntry | undefined {
  if (!Buffer.isBuffer(reply)) return undefined;
  const start = reply.indexOf(SPACE) + 1;
  const end = reply.indexOf(SPACE, start);
  const fingerprint = reply.toString('latin1', start, end);
  const state = STATES[String.fromCharCode(reply.readUInt8(0)) as keyof typeof STATES];
  return state === 'completed'
    ? { state, fingerprint, record: reply.subarray(end + 1) }
    : { state, fingerprint };
}
