import { hash } from 'node:crypto';
import { ownerOf, type Call } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import type { Reporter } from '../events/events.js';
import { isPlainObject } from '../identity/fingerprint.js';
import { DONE, type IdempotencyRecord, type ValueRecord } from '../engine/record.js';
import type { Class, Codec, Values } from '../engine/values.js';
import { classNameOf, findInstance, isExactly } from './instances.js';
import { describeLoss } from './loss-advice.js';
import { findLosses, type Loss } from './losses.js';

const NO_VALUE: ValueRecord = { kind: 'value', body: Buffer.alloc(0), empty: true };
const MAX_WARNINGS_PER_TOPIC = 5;
const MAX_TOPICS = 1000;

/** Applies the app's codec and the `type` option, and warns of what a replay would lose. */
export class CodecValues implements Values {
  private readonly warnings = new Map<string, Set<string>>();

  constructor(
    private readonly codec: Codec,
    private readonly reporter: Reporter,
  ) {}

  toRecord(call: Call, value: unknown, type?: Class): IdempotencyRecord {
    try {
      return this.encode(call, value, type);
    } catch (error) {
      this.reporter.error(call, 'encode', error);
      return DONE;
    }
  }

  encode(call: Call, value: unknown, type?: Class): ValueRecord {
    if (value === undefined) return NO_VALUE;

    for (const loss of findLosses(value, this.codec, type)) {
      // A route's value goes straight to the client, hidden fields and all.
      const mayLeak = loss.isUnnamed && call.origin.source === 'http' && !call.isStep;
      // Without a step's value, no retry could finish the work.
      if (mayLeak || (call.policy.strict && !call.isStep)) {
        throw misuse(describeLoss(call, loss, this.codec, type));
      }
      this.warn(call, loss, type);
    }

    try {
      return { kind: 'value', body: Buffer.from(this.codec.encode(value, type)) };
    } catch (error) {
      throw misuse(
        `The codec could not encode a result of ${ownerOf(call)} (${classNameOf(error)}). ` +
          'Return plain data without cycles, or set a codec that can.',
      );
    }
  }

  encodeResolved(call: Call, value: unknown, type?: Class): ValueRecord {
    // Strictly, since whatever a replay would lose may be what hides a field.
    const origin = { ...call.origin, process: 'resolve()' };
    const record = this.encode(
      { ...call, origin, policy: { ...call.policy, strict: true } },
      value,
      type,
    );
    const isRevivedByCodec =
      this.codec.classes?.some((listed) => listed === type) &&
      findInstance(value, (instance) => isExactly(instance, type));
    return isRevivedByCodec ? record : { ...record, typeChecksum: checksumOf(type) };
  }

  decode(call: Call, { body, empty, typeChecksum }: ValueRecord, type?: Class): unknown {
    if (empty) return undefined;
    if (typeChecksum && typeChecksum !== checksumOf(type)) {
      this.reporter.warnOnce(
        `resolve() recorded a result of ${ownerOf(call)} with a type that this handler does not have. No serializer ` +
          'would hide its fields, so retries are refused. Give the handler the same type.',
      );
      throw refuse.resultUnavailable();
    }
    try {
      const value = this.codec.decode(body, type);
      const isRevived = !type || findInstance(value, (instance) => isExactly(instance, type));
      return isRevived ? value : revive(value, type);
    } catch (error) {
      const refusal = refuse.unreadable(`the codec could not decode it (${classNameOf(error)})`);
      this.reporter.error(call, 'decode', refusal);
      throw refusal;
    }
  }

  /** In a header, since the codec may know only the app's values. */
  encodeStepName(name: string): ValueRecord {
    return { ...NO_VALUE, head: { status: 0, headers: { step: name } } };
  }

  /** A stored slot with no header has the name as its value. */
  decodeStepName(record: IdempotencyRecord): string | undefined {
    if (record.kind !== 'value') return undefined;
    try {
      const name = record.head ? record.head.headers.step : this.codec.decode(record.body);
      return typeof name === 'string' ? name : undefined;
    } catch {
      return undefined;
    }
  }

  /** The names of steps and fields may come from data, and must not crowd out other warnings. */
  private warn(call: Call, loss: Loss, type?: Class): void {
    const topic = `${call.origin.process} ${call.isStep ?? false} ${loss.kind} ${loss.className}`;
    const said = this.warnings.get(topic) ?? new Set<string>();
    const place = `${call.step ?? ''} ${loss.path}`;
    if (said.has(place) || said.size >= MAX_WARNINGS_PER_TOPIC) return;
    if (this.warnings.size < MAX_TOPICS) this.warnings.set(topic, said.add(place));
    this.reporter.warnOnce(describeLoss(call, loss, this.codec, type));
  }
}

/** From 1 to 65,535, or 0 for no class. */
function checksumOf(type?: Class): number {
  return type ? hash('sha256', type.name, 'buffer').readUInt16BE() || 1 : 0;
}

function revive(value: unknown, type: Class): unknown {
  for (const item of Array.isArray(value) ? (value as unknown[]) : [value]) {
    if (isPlainObject(item)) Object.setPrototypeOf(item, type.prototype as object);
  }
  return value;
}
