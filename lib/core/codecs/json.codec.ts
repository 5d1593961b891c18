import { types } from 'node:util';
import { IdempotencyConfigError } from '../options/config.error.js';
import { isPlainObject } from '../identity/fingerprint.js';
import type { Class, Codec } from '../engine/values.js';

/** Options of `jsonCodec`. */
export interface JsonCodecOptions {
  /**
   * Classes whose instances replay as instances, at any depth. They are stored by name, so renaming
   * a class makes its stored results unreadable.
   * @default []
   */
  classes?: readonly Class[];
}

/** What JSON lacks is written as `{ "$": tag, "v": content }`. */
interface Tagged {
  $: string;
  v?: unknown;
}

type Fields = Record<string, unknown>;

/**
 * The default codec: JSON that also keeps `Date`, `BigInt`, `Buffer`, `Map`, `Set` and `undefined`.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ codec: jsonCodec({ classes: [Order, Money] }) });
 * ```
 */
export function jsonCodec({ classes = [] }: JsonCodecOptions = {}): Codec {
  checkClasses(classes);
  const tags = new Map(
    classes.map((named): [unknown, string] => [named.prototype, `class ${named.name}`]),
  );
  const prototypes = new Map(Array.from(tags, ([prototype, tag]) => [tag, prototype as object]));

  return {
    name: 'json',
    classes,
    encode: (value, type): string =>
      JSON.stringify(
        pack(
          value,
          (prototype) =>
            tags.get(prototype) ?? (type && prototype === type.prototype ? 'type' : undefined),
        ),
      ),
    decode: (bytes, type): unknown =>
      unpack(JSON.parse(bytes.toString()), (tag) =>
        tag === 'type' ? ((type ?? Object).prototype as object) : prototypes.get(tag),
      ),
  };
}

function pack(root: unknown, tagOf: (prototype: unknown) => string | undefined): unknown {
  const ancestors = new Set<object>();

  function packValue(value: unknown): unknown {
    switch (typeof value) {
      case 'string':
      case 'boolean':
        return value;
      case 'number':
        if (Object.is(value, -0)) return { $: 'Number', v: '-0' };
        return Number.isFinite(value) ? value : { $: 'Number', v: String(value) };
      case 'bigint':
        return { $: 'BigInt', v: String(value) };
      case 'undefined':
        return { $: 'undefined' };
      case 'object': {
        if (value === null) return null;
        if (ancestors.has(value)) throw new TypeError('The value contains itself.');
        ancestors.add(value);
        const packed = packObject(value);
        ancestors.delete(value);
        return packed;
      }
      default:
        throw new TypeError(`A ${typeof value} has no JSON form.`);
    }
  }

  function packObject(value: object): unknown {
    if (Array.isArray(value)) return Array.from(value, packValue);
    if (!isPlainObject(value)) {
      if (types.isDate(value)) return { $: 'Date', v: value.toJSON() };
      if (types.isUint8Array(value)) {
        const v = Buffer.from(value).toString('base64');
        return { $: Buffer.isBuffer(value) ? 'Buffer' : 'Uint8Array', v };
      }
      if (types.isMap(value)) return { $: 'Map', v: Array.from(value, packValue) };
      if (types.isSet(value)) return { $: 'Set', v: Array.from(value, packValue) };
      // After those, whose content is not in their fields, even if `type` names them.
      const tag = tagOf(Object.getPrototypeOf(value));
      if (tag) return { $: tag, v: packFields(value) };
    }
    const { toJSON } = value as Fields;
    const json: unknown = typeof toJSON === 'function' ? toJSON.call(value) : value;
    if (json !== value) return packValue(json);
    // Data that looks like a tag stays data.
    return Object.hasOwn(value, '$') ? { $: 'Object', v: packFields(value) } : packFields(value);
  }

  function packFields(value: object): Fields {
    const fields = Object.entries(value).filter(([, field]) => typeof field !== 'function');
    return Object.fromEntries(fields.map(([name, field]) => [name, packValue(field)]));
  }

  return packValue(root);
}

function unpack(root: unknown, prototypeOf: (tag: string) => object | undefined): unknown {
  function unpackValue(json: unknown): unknown {
    if (typeof json !== 'object' || json === null) return json;
    if (Array.isArray(json)) return json.map(unpackValue);
    return Object.hasOwn(json, '$') ? unpackTagged(json as Tagged) : unpackFields(json);
  }

  function unpackTagged({ $: tag, v }: Tagged): unknown {
    switch (tag) {
      case 'undefined':
        return undefined;
      case 'Number':
        return Number(v);
      case 'BigInt':
        return BigInt(v as string);
      case 'Date':
        return new Date((v as string | null) ?? NaN);
      case 'Buffer':
        return Buffer.from(v as string, 'base64');
      case 'Uint8Array':
        return new Uint8Array(Buffer.from(v as string, 'base64'));
      case 'Map':
        return new Map(unpackValue(v) as [unknown, unknown][]);
      case 'Set':
        return new Set(unpackValue(v) as unknown[]);
      case 'Object':
        return unpackFields(v as object);
    }
    const prototype = prototypeOf(tag);
    if (!prototype) throw new TypeError('The value names a class that is not listed.');
    // No constructor and no setter runs on stored data.
    return Object.setPrototypeOf(unpackFields(v as object), prototype);
  }

  /** `fromEntries` defines properties, so `__proto__` is a field like any other. */
  function unpackFields(json: object): Fields {
    return Object.fromEntries(
      Object.entries(json).map(([name, field]) => [name, unpackValue(field)]),
    );
  }

  return unpackValue(root);
}

function checkClasses(classes: unknown): void {
  const isUsable =
    Array.isArray(classes) &&
    classes.every((named: unknown) => typeof named === 'function' && named.name !== '') &&
    new Set(classes.map((named: Class) => named.name)).size === new Set(classes).size;
  if (isUsable) return;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'classes',
    value: classes,
    fix: 'List classes with different names, such as jsonCodec({ classes: [Order, Money] }).',
  });
}
