import { hash } from 'node:crypto';
import { refuse } from '../../errors.js';
import type { Claim, ClaimResult, StoreEntry } from '../../engine/store.js';

const NO = 0;
const YES = 1;
const TAKEN_OVER = 2;
const UNREADABLE = -1;

/**
 * One script does every operation, for any number of keys. Its arguments come from `pack`.
 *
 * A key's value is a letter (r: running, t: running after a takeover, c: completed), the token, a
 * space, the fingerprint, a space, and then the record or, until there is one, the ttl. An
 * unfinished key expires one ttl after its lease does, so its PTTL tells whether that has lapsed.
 */
export const SCRIPT = `
local NO, YES, TAKEN_OVER, UNREADABLE = ${NO}, ${YES}, ${TAKEN_OVER}, ${UNREADABLE}
local call, try, sub, match = redis.call, redis.pcall, string.sub, string.match

-- signature is the middle of a value: the token, a space, the fingerprint and a space.
local function hold(key, state, signature, ttl, expiry)
  call('SET', key, state .. signature .. ttl, 'PX', expiry)
  return state == 't' and TAKEN_OVER or YES
end

local function complete(key, signature, ttl, record)
  call('SET', key, 'c' .. signature .. record, 'PX', ttl)
  return YES
end

local function withoutToken(signature) return match(signature, ' .*') end

local function run(key, operation, signature, ttl, expiry, record)
  if operation == 'delete' then return call('DEL', key) end
  local isClaim = operation == 'claim' or operation == 'take over'
  local isResult = operation == 'complete' or operation == 'squeeze'

  local value = try('GET', key)
  if not value then
    if isResult then return complete(key, signature, ttl, record) end
    return isClaim and hold(key, 'r', signature, ttl, expiry) or NO
  end
  if value.err then return string.find(value.err, 'WRONGTYPE') and UNREADABLE or error(value) end
  local state = sub(value, 1, 1)

  local isOurs = operation ~= 'get' and sub(value, 2, #signature + 1) == signature
  if isOurs then
    -- A full Redis lets a script go on once it has written. These add little or nothing to a key that is there.
    if (operation == 'renew' or operation == 'release' or operation == 'squeeze') and #KEYS == 1 then
      try('PEXPIRE', key, call('PTTL', key) + 1)
    end
    if isResult then return complete(key, signature, ttl, record) end
    if state == 'c' then return isClaim and value or YES end
    if operation ~= 'release' then return hold(key, state, signature, ttl, expiry) end
    if state == 'r' then return call('DEL', key) end
    -- Abandoned again: it has no token, and no lease is left in its expiry.
    return hold(key, 't', withoutToken(signature), ttl, ttl)
  end

  local spacedFingerprint, rest = match(value, '^[rtc]%S*( %S* )()')
  if not rest then return UNREADABLE end
  if not isClaim and operation ~= 'get' then return NO end
  if state == 'c' then return value end
  local keptFor = tonumber(sub(value, rest))
  if not keptFor then return UNREADABLE end
  if call('PTTL', key) > keptFor then return 'r' .. spacedFingerprint end
  if operation == 'take over' and spacedFingerprint == withoutToken(signature) then
    return hold(key, 't', signature, ttl, expiry)
  end
  return 'a' .. spacedFingerprint
end

local replies, packed, at = {}, ARGV[1], 1
for index, key in ipairs(KEYS) do
  local operation, signature, ttl, expiry, argument, record
  -- Four texts that end in a zero byte, the number of the record's own argument or 0, and a record after its length.
  operation, signature, ttl, expiry, argument, record, at = struct.unpack('>ssssBHc0', packed, at)
  replies[index] = run(key, operation, signature, ttl, expiry, ARGV[argument] or record)
end
return replies`;

export const SCRIPT_SHA = hash('sha1', SCRIPT);

/** `squeeze` is a `complete` that a full Redis takes too. */
export type Operation =
  'claim' | 'take over' | 'renew' | 'complete' | 'squeeze' | 'release' | 'get' | 'delete';

export interface Command {
  /** Text fields that each end in a zero byte, which none can contain. */
  readonly fields: string;
  readonly record: Buffer;
}

const NO_RECORD = Buffer.alloc(0);
/** So that a full batch stays under 1 MB, the lowest limit that Redis can have on an argument. */
const MAX_PACKED_RECORD = 4096;
/** The number of the record's argument, and its length. */
const RECORD_HEAD = 3;

export function commandOf(
  operation: Operation,
  { token, fingerprint, lease, ttl }: Omit<Claim, 'mayTakeOver'>,
  record: Buffer = NO_RECORD,
): Command {
  const expiry = Math.floor(lease + ttl);
  return { fields: `${operation}\0${token} ${fingerprint} \0${ttl}\0${expiry}\0`, record };
}

/**
 * Puts all in one argument, since a client spends more on each of many arguments than Redis does on a key.
 * Only a large record gets one of its own.
 */
export function pack(commands: readonly Command[]): Buffer[] {
  const packedPart = (record: Buffer): Buffer =>
    record.length > MAX_PACKED_RECORD ? NO_RECORD : record;
  let size = 0;
  for (const { fields, record } of commands) {
    size += fields.length + RECORD_HEAD + packedPart(record).length;
  }
  const packed = Buffer.allocUnsafe(size);
  const args: Buffer[] = [hiddenFromTraces(packed)];
  let at = 0;
  for (const { fields, record } of commands) {
    const part = packedPart(record);
    at += packed.write(fields, at, 'latin1');
    at = packed.writeUInt8(
      part === record ? 0 : args.push(hiddenFromTraces(record.subarray())),
      at,
    );
    at = packed.writeUInt16BE(part.length, at);
    packed.set(part, at);
    at += part.length;
  }
  return args;
}

/**
 * Tracers turn a script's arguments into text for a span, which would then hold the responses of a
 * whole batch. A client sends a Buffer's bytes, and never asks for its text.
 */
export function hiddenFromTraces(argument: Buffer): Buffer {
  argument.toString = placeholder;
  return argument;
}

function placeholder(): string {
  return '?';
}

/** A number is text under ioredis's `stringNumbers`. */
export type Reply = Buffer | number | string;

const SPACE = 0x20;
const STATES = { c: 'completed', r: 'running', a: 'abandoned' } as const;

/** Anything else, such as a record that the client has decoded to text, would pass for "acquired". */
export function isReply(reply: unknown): reply is Reply {
  if (typeof reply === 'string') return /^-?\d$/.test(reply);
  return typeof reply === 'number' || Buffer.isBuffer(reply);
}

export function foreignValue(): Error {
  return refuse.unreadable('Redis holds something else under it');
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
