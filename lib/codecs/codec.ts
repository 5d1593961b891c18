import type { Call } from '../engine/call.js';
import type { IdempotencyRecord, ValueRecord } from '../engine/record.js';

/** A class, as the `type` option and `jsonCodec({ classes })` take it. */
export type Class<T = unknown> = abstract new (...args: never[]) => T;

/** Turns the values that operations return into bytes, and back. */
export interface Codec {
  /** `type` is the option of that name, if it is set. Text is stored as UTF-8. */
  encode(value: unknown, type?: Class): Uint8Array | string;
  decode(bytes: Buffer, type?: Class): unknown;
  /** The classes that the codec revives at any depth. An app's own codec is trusted with them. */
  readonly classes?: readonly Class[];
  /** Shown in the configuration snapshot. */
  readonly name?: string;
}

/** How the engine turns values into records and back. */
export interface Values {
  /** Never throws: a value that cannot be kept is reported, and gives "done, result not kept". */
  toRecord(call: Call, value: unknown, type?: Class): IdempotencyRecord;
  /** Throws a misuse error, with the class, the path and the fix, if the value would not replay as it was. */
  encode(call: Call, value: unknown, type?: Class): ValueRecord;
  /** For `resolve`, whose `type` may not be the handler's. `decode` then refuses it under any other. */
  encodeResolved(call: Call, value: unknown, type?: Class): ValueRecord;
  decode(call: Call, record: ValueRecord, type?: Class): unknown;
  /** For an operator, who may see a value under any type, and as plain data if its class is not found. */
  inspect(call: Call, record: ValueRecord, type?: Class): unknown;
  /** Never throws, and works under a codec that knows only the app's values. */
  encodeStepName(name: string): ValueRecord;
  /** Undefined if the record holds no name that can be read. */
  decodeStepName(record: IdempotencyRecord): string | undefined;
}
