import { hash } from 'node:crypto';
import { ownerOf, type Call } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import type { Reporter } from '../events/events.js';
import { isPlainObject } from '../identity/fingerprint.js';
import { DONE, type IdempotencyRecord, type ValueRecord } from '../engine/record.js';
import type { Class, Codec, Values } from './codec.js';
import { classNameOf, findInstance, isExactly } from './instances.js';
import { decodeWithoutClasses, MissingClassError } from './json.codec.js';
import { describeLoss, findLoss, type Loss } from './losses.js';

const NO_VALUE: ValueRecord = { kind: 'value', body: Buffer.alloc(0), empty: true };

/** Applies the app's codec and the `type` option, and refuses a value that would not replay as it was. */
export class CodecValues implements Values {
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

    let loss: Loss | undefined;
    try {
      const body = Buffer.from(this.codec.encode(value, type));
      loss = findLoss(value, this.codec, type, () => this.open(body, type));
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

  encodeResolved(call: Call, value: unknown, type?: Class): ValueRecord {
    const origin = { ...call.origin, process: 'resolve()' };
    const record = this.encode({ ...call, origin }, value, type);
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
      return this.open(body, type);
    } catch (error) {
      throw this.reportUnreadable(call, error);
    }
  }

  inspect(call: Call, { body, empty }: ValueRecord, type?: Class): unknown {
    if (empty) return undefined;
    try {
      return this.open(body, type);
    } catch (error) {
      if (error instanceof MissingClassError && this.codec.name === 'json') {
        return decodeWithoutClasses(body);
      }
      throw this.reportUnreadable(call, error);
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

  private open(body: Buffer, type?: Class): unknown {
    const value = this.codec.decode(body, type);
    const isRevived = !type || findInstance(value, (instance) => isExactly(instance, type));
    return isRevived ? value : revive(value, type);
  }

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
    this.reporter.error(
      call,
      'decode',
      isMissingClass ? misuse(`${refusal.message} ${error.message}`) : refusal,
    );
    return refusal;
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
