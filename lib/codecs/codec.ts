/** A class, as the `type` option and `jsonCodec({ classes })` take it. */
export type Class<T = unknown> = abstract new (...args: never[]) => T;

/**
 * Turns the values that operations return into bytes, and back. Your own codec is trusted with plain data, dates,
 * maps, sets and bytes. If a value holds any other instance, the library decodes it once before storing it, and
 * keeps it only if its class comes back.
 */
export interface Codec {
  /** `type` is the option of that name, if it is set. Text is stored as UTF-8. */
  encode(value: unknown, type?: Class): Uint8Array | string;
  decode(bytes: Buffer, type?: Class): unknown;
  /** The classes that the codec revives at any depth. An app's own codec is trusted with them. */
  readonly classes?: readonly Class[];
  /** Shown in the configuration snapshot. */
  readonly name?: string;
}
