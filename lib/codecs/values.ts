import { hash } from 'node:crypto';
import { ownerOf, type Call } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { isPlainObject } from '../identity/fingerprint.js';
import { DONE, type IdempotencyRecord, type ValueRecord } from '../engine/record.js';
import type { Class, Codec } from './codec.js';
import { classNameOf, findInstance, isExactly } from './instances.js';
import { decodeWithoutClasses, MissingClassError } from './json.codec.js';
import { describeLoss, findLoss, type Loss } from './losses.js';

export const NO_VALUE: ValueRecord = { kind: 'value', body: Buffer.alloc(0), empty: true };

/**
 * Turns the values that operations return into records and back, with the app's codec and the `type`
 * option. It refuses a value that would not replay as it was.
 */
export class Values {
  constructor(
    private readonly codec: Codec,
    private readonly hub: EventHub,
  ) {}

  /** Never throws: a value that cannot be kept is reported, and gives "done, result not kept". */
  toRecord(call: Call, value: unknown, type?: Class): IdempotencyRecord {
    try {
      return this.encode(call, value, type);
    } catch (error) {
      this.hub.error(call, 'encode', error);
      return DONE;
    }
  }

  /** Throws a misuse error, with the class, the path and the fix, if the value would not replay as it was. */
  encode(call: Call, value: unknown, type?: Class): ValueRecord {
    if (value === undefined) return NO_VALUE;

    let loss: Loss | undefined;
    try {
      const body = Buffer.from(this.codec.encode(value, type));
      loss = findLoss(value, this.codec, type, () => this.decodeBody(body, type));
      if (!loss) return { kind: 'value', body };
    } catch (error) {
      loss = this.explainFailure(value, type);
      if (!loss) {
        throw misuse(
          `The codec could not encode a result of ${ownerOf(call)} (${classNameOf(error)}). ` +
            'Return plain data, or set a codec that can.',
        );
      }
    }
    throw misuse(describeLoss(call, loss, this.codec, type));
  }

  /** For `resolve`, whose `type` may not be the handler's. `decode` then refuses the record under any other. */
  encodeResolved(call: Call, value: unknown, type?: Class): ValueRecord {
    const origin = { ...call.origin, process: 'resolve()' };
    const record = this.encode({ ...call, origin }, value, type);
    const isRevivedByCodec =
      this.codec.classes?.some((listed) => listed === type) &&
      findInstance(value, (instance) => isExactly(instance, type));
    return isRevivedByCodec ? record : { ...record, typeChecksum: typeChecksumOf(type) };
  }

  /** Throws a refusal if the value cannot be replayed. */
  decode(call: Call, { body, empty, typeChecksum }: ValueRecord, type?: Class): unknown {
    if (empty) return undefined;
    if (typeChecksum && typeChecksum !== typeChecksumOf(type)) {
      this.hub.warnOnce(
        `resolve() recorded a result of ${ownerOf(call)} with a type that this handler does not have. A serializer ` +
          'could not hide its excluded fields, so retries are refused. Give the handler the same type.',
      );
      throw refuse.resultUnavailable();
    }
    try {
      return this.decodeBody(body, type);
    } catch (error) {
      throw this.reportUnreadable(call, error);
    }
  }

  /** Decodes for an operator, who may see a value under any type, and as plain data if its class is not found. */
  inspect(call: Call, { body, empty }: ValueRecord, type?: Class): unknown {
    if (empty) return undefined;
    try {
      return this.decodeBody(body, type);
    } catch (error) {
      if (error instanceof MissingClassError && this.codec.name === 'json') {
        return decodeWithoutClasses(body);
      }
      throw this.reportUnreadable(call, error);
    }
  }

  /** The name goes in a header, since the app's codec may know only the app's own values. */
  encodeStepName(name: string): ValueRecord {
    return { ...NO_VALUE, head: { status: 0, headers: { step: name } } };
  }

  /** Undefined if the record holds no name. In a stored record with no header, the name is the value. */
  decodeStepName(record: IdempotencyRecord): string | undefined {
    if (record.kind !== 'value') return undefined;
    try {
      const name = record.head ? record.head.headers.step : this.codec.decode(record.body);
      return typeof name === 'string' ? name : undefined;
    } catch {
      return undefined;
    }
  }

  private decodeBody(body: Buffer, type?: Class): unknown {
    const value = this.codec.decode(body, type);
    const isRevived = !type || findInstance(value, (instance) => isExactly(instance, type));
    return isRevived ? value : applyType(value, type);
  }

  /** Looks for the part of a value that made the codec throw. */
  private explainFailure(value: unknown, type?: Class): Loss | undefined {
    try {
      return findLoss(value, this.codec, type);
    } catch {
      // What stopped the codec, such as too deep a value, may stop the search too.
      return undefined;
    }
  }

  /** The caller is told less than the log, which may name a class of the app. */
  private reportUnreadable(call: Call, error: unknown): Error {
    const isMissingClass = error instanceof MissingClassError;
    const cause = isMissingClass
      ? 'its class was not found'
      : `the codec could not decode it (${classNameOf(error)})`;
    const refusal = refuse.unreadable(cause);
    this.hub.error(
      call,
      'decode',
      isMissingClass ? misuse(`${refusal.message} ${error.message}`) : refusal,
    );
    return refusal;
  }
}

/** From 1 to 65,535, or 0 for no class. */
function typeChecksumOf(type?: Class): number {
  return type ? hash('sha256', type.name, 'buffer').readUInt16BE() || 1 : 0;
}

/** Applies `type` to a value, or to each item of an array, where the codec has not done so. */
function applyType(value: unknown, type: Class): unknown {
  for (const item of Array.isArray(value) ? (value as unknown[]) : [value]) {
    if (isPlainObject(item)) Object.setPrototypeOf(item, type.prototype as object);
  }
  return value;
}
