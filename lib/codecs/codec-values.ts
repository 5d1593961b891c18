import type { Call } from '../engine/call.js';
import { misuse, refuse } from '../engine/errors.js';
import type { Reporter } from '../engine/events.js';
import { isPlainObject } from '../engine/fingerprint.js';
import { DONE, type IdempotencyRecord, type ValueRecord } from '../engine/record.js';
import type { Class, Codec, Values } from '../engine/values.js';
import { findInstance, isExactly } from './instances.js';

/** Applies the app's codec and the `type` option, and watches for classes that neither names. */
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
    if (value === undefined) return { kind: 'value', body: Buffer.alloc(0), empty: true };

    const { process, source } = call.origin;
    const unnamed = this.unnamedClass(value, type);
    if (unnamed !== undefined) {
      const advice =
        `A result of ${process} holds an instance of ${unnamed}, which would replay as plain ` +
        `data that no serializer filters. Set type: ${unnamed}, or list it in jsonCodec({ classes }).`;
      // A route's value goes straight to the client, hidden fields and all.
      if (source === 'http' && !call.isStep) throw misuse(advice);
      this.reporter.warnOnce(advice);
    }

    try {
      return { kind: 'value', body: Buffer.from(this.codec.encode(value, type)) };
    } catch (error) {
      throw misuse(
        `The codec could not encode a result of ${process} (${nameOf(error)}). ` +
          'Return plain data without cycles, or set a codec that can.',
      );
    }
  }

  decode(call: Call, { body, empty }: ValueRecord, type?: Class): unknown {
    if (empty) return undefined;
    try {
      const value = this.codec.decode(body, type);
      const isRevived = !type || findInstance(value, (instance) => isExactly(instance, type));
      return isRevived ? value : revive(value, type);
    } catch (error) {
      const refusal = refuse.unreadable(`the codec could not decode it (${nameOf(error)})`);
      this.reporter.error(call, 'decode', refusal);
      throw refusal;
    }
  }

  private unnamedClass(value: unknown, type?: Class): string | undefined {
    const { classes } = this.codec;
    const isNamed = (instance: object): boolean =>
      classes
        ? isExactly(instance, type) || classes.some((named) => isExactly(instance, named))
        : isExactly(instance, type) && outermost(value).includes(instance);
    const instance = findInstance(value, (candidate) => !isNamed(candidate));
    return instance && nameOf(instance);
  }
}

function outermost(value: unknown): unknown[] {
  return Array.isArray(value) ? value : [value];
}

function revive(value: unknown, type: Class): unknown {
  for (const item of outermost(value)) {
    if (isPlainObject(item)) Object.setPrototypeOf(item, type.prototype as object);
  }
  return value;
}

/** Only the name: a codec's error message tends to quote the data. */
function nameOf(instance: unknown): string {
  return (instance as { constructor?: Class } | undefined)?.constructor?.name || 'an unnamed class';
}
