import { types } from 'node:util';
import { IdempotencyConfigError } from '../options/config.error.js';
import { isPlainObject } from '../identity/fingerprint.js';
import type { Class, Codec } from './codec.js';
import { classOf, findDecorated, replayPrototypes } from './classes.js';
import { readFields } from './instances.js';
import { LIBRARY_VALUES, saveLibraryValue } from './library-values.js';
import { withRescan } from './modules.js';

/** Options of `jsonCodec`. */
export interface JsonCodecOptions {
  /**
   * Classes whose instances replay as instances, at any depth. A list stores each under its own name. With
   * `{ StoredName: Class }` you choose the name, so that the class can be renamed. A class that has decorators of
   * class-transformer, TypeORM or MikroORM is found without this.
   *
   * Also list the classes of a module that is loaded on demand, of a library that is bundled, and those whose
   * decorators only a serializer of your own reads. A class may have several names, and is written under the
   * first.
   * @default []
   */
  classes?: readonly Class[] | Readonly<Record<string, Class>>;
}

/** What JSON lacks is written as `{ "$": tag, "v": content }`. */
interface Tagged {
  $: string;
  v?: unknown;
}

type Fields = Record<string, unknown>;

/** A stored value needs a class that this process cannot find. The message holds none of its data. */
export class MissingClassError extends TypeError {}

const CLASS = 'class ';
const TYPE = 'type';
const TYPED_ARRAYS = new Map<string, new (buffer: ArrayBuffer) => object>(
  Object.entries({
    ...{ Int8Array, Int16Array, Int32Array, BigInt64Array, Float32Array, Float64Array },
    ...{ Uint8Array, Uint8ClampedArray, Uint16Array, Uint32Array, BigUint64Array },
  }),
);

/**
 * The default codec: JSON that also keeps `Date`, `BigInt`, `Buffer`, typed arrays, `Map`, `Set`, `RegExp`, `URL`,
 * `undefined`, and instances of the classes that are decorated or listed.
 *
 * - An instance is restored without running its constructor or its setters.
 * - An unlisted class with no method, getter or known decorator replays as plain data, so `instanceof` is false. That
 *   is not so if a parent has one of those, or if your dependencies are bundled: list the class then.
 * - A plain object loses its non-enumerable fields, and an object that appears twice replays as two.
 * - These cannot be kept: a promise, a function, a cycle, an `Error`, a class with `#private` members, a MikroORM
 *   entity with a `Collection` or an unloaded relation, a Mongoose document with unsaved changes, a plain object
 *   with `toJSON`, an instance with a non-enumerable field, a subclass of a built-in, and an array with an added field.
 * - State in a closure or a `WeakMap` is lost, and that is noticed only if `toJSON` shows it.
 * - A `Decimal` from an ES module is found only from Node 20.19 or 22.12, and not in Jest. Elsewhere, list its
 *   class.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ codec: jsonCodec({ classes: [Order, Money] }) });
 * ```
 */
export function jsonCodec({ classes = [] }: JsonCodecOptions = {}): Codec {
  const listed = nameClasses(classes);
  // Reversed, so that a class with several names is written under the first.
  const listedTags = new Map(
    [...listed]
      .reverse()
      .map(([name, named]): [unknown, string] => [named.prototype, CLASS + name]),
  );
  const findClass = (name: string): object | undefined =>
    (listed.get(name)?.prototype as object | undefined) ?? findDecorated(name);

  return {
    name: 'json',
    classes: [...new Set(listed.values())],
    encode(value, type): string {
      const find = memoize(findClass);
      const tagOf = (prototype: object): string | undefined => {
        if (listedTags.has(prototype)) return listedTags.get(prototype);
        if (prototype === type?.prototype) return TYPE;
        const name = classOf(prototype)?.name ?? '';
        return find(name) === prototype ? CLASS + name : undefined;
      };
      return JSON.stringify(pack(value, tagOf));
    },
    decode(bytes, type): unknown {
      const find = memoize((name) => withRescan(() => findClass(name)));
      return unpack(JSON.parse(bytes.toString()), (tag, content) => {
        if (tag !== TYPE && !tag.startsWith(CLASS)) return restoreLibraryValue(tag, content);
        const name = tag.slice(CLASS.length);
        const prototype = tag === TYPE ? (type?.prototype as object | undefined) : find(name);
        // As plain data, the value would show the fields that its class hides.
        if (!prototype) throw tag === TYPE ? missingType() : missingClass(name);
        // Not `new`: no constructor and no setter runs on stored data.
        return Object.setPrototypeOf(content, prototype);
      });
    },
  };
}

/** Reads what `jsonCodec` wrote, with each instance as the data that was stored for it. */
export function decodeWithoutClasses(bytes: Buffer): unknown {
  return unpack(JSON.parse(bytes.toString()), (_tag, content) => content);
}

/** Turns a value into plain JSON data. `tagOf` gives the tag under which a class is stored, if it has one. */
function pack(root: unknown, tagOf: (prototype: object) => string | undefined): unknown {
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
    const tagged = isPlainObject(value) ? undefined : (packBuiltIn(value) ?? packInstance(value));
    if (tagged) return tagged;
    const { toJSON } = value as Fields;
    const json: unknown = typeof toJSON === 'function' ? toJSON.call(value) : value;
    if (json !== value) return packValue(json);
    // Data that looks like a tag stays data.
    return Object.hasOwn(value, '$') ? { $: 'Object', v: packFields(value) } : packFields(value);
  }

  /** Comes first even if `type` names one of these, whose content is not in their fields. */
  function packBuiltIn(value: object): Tagged | undefined {
    if (types.isDate(value)) return { $: 'Date', v: value.toJSON() };
    if (types.isTypedArray(value)) {
      const v = Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString('base64');
      return { $: Buffer.isBuffer(value) ? 'Buffer' : value[Symbol.toStringTag], v };
    }
    if (types.isMap(value)) return { $: 'Map', v: Array.from(value, packValue) };
    if (types.isSet(value)) return { $: 'Set', v: Array.from(value, packValue) };
    if (types.isArrayBuffer(value)) {
      return { $: 'ArrayBuffer', v: Buffer.from(value).toString('base64') };
    }
    if (types.isRegExp(value)) return { $: 'RegExp', v: [value.source, value.flags] };
    return value instanceof URL ? { $: 'URL', v: value.href } : undefined;
  }

  function packInstance(value: object): Tagged | undefined {
    for (const prototype of replayPrototypes(value)) {
      const tag = tagOf(prototype);
      if (tag) return { $: tag, v: packFields(value) };
    }
    const library = saveLibraryValue(value);
    return library && { $: library.name, v: packValue(library.saved) };
  }

  function packFields(value: object): Fields {
    const fields = readFields(value).filter(([, field]) => typeof field !== 'function');
    return Object.fromEntries(fields.map(([name, field]) => [name, packValue(field)]));
  }

  return packValue(root);
}

/** The reverse of `pack`. `revive` is given each tag that is not of a built-in. */
function unpack(root: unknown, revive: (tag: string, content: unknown) => unknown): unknown {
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
      case 'ArrayBuffer':
        return bytesOf(v);
      case 'RegExp':
        return new RegExp(...(v as [string, string]));
      case 'URL':
        return new URL(v as string);
      case 'Map':
        return new Map(unpackValue(v) as [unknown, unknown][]);
      case 'Set':
        return new Set(unpackValue(v) as unknown[]);
      case 'Object':
        return unpackFields(v as object);
    }
    const TypedArray = TYPED_ARRAYS.get(tag);
    if (TypedArray) return new TypedArray(bytesOf(v));
    return revive(tag, LIBRARY_VALUES.has(tag) ? unpackValue(v) : unpackFields(v as object));
  }

  /** `fromEntries` defines properties, so `__proto__` is a field like any other. */
  function unpackFields(json: object): Fields {
    return Object.fromEntries(
      Object.entries(json).map(([name, field]) => [name, unpackValue(field)]),
    );
  }

  return unpackValue(root);
}

/** A copy, since a small Buffer shares its memory with others. */
function bytesOf(base64: unknown): ArrayBuffer {
  return new Uint8Array(Buffer.from(base64 as string, 'base64')).buffer;
}

function restoreLibraryValue(tag: string, saved: unknown): object {
  const restored = withRescan(() => LIBRARY_VALUES.get(tag)?.restore(saved as never));
  if (restored) return restored;
  throw new MissingClassError(
    `It holds a ${JSON.stringify(tag)}, which is not listed, or whose library or model this instance has not loaded. ` +
      'Load that library or model at start-up, or list the class in jsonCodec({ classes }).',
  );
}

function missingClass(name: string): MissingClassError {
  return new MissingClassError(
    `It holds the class ${JSON.stringify(name)}, which is not listed and is not the name of exactly one ` +
      `decorated class. Write jsonCodec({ classes: { ${JSON.stringify(name)}: TheClass } }).`,
  );
}

function missingType(): MissingClassError {
  return new MissingClassError(
    'It was stored with a type, and this call has none. Set type again until those records expire.',
  );
}

function memoize<T>(find: (name: string) => T): (name: string) => T {
  const results = new Map<string, T>();
  return (name) => {
    if (!results.has(name)) results.set(name, find(name));
    return results.get(name) as T;
  };
}

function nameClasses(classes: unknown): Map<string, Class> {
  const entries = Array.isArray(classes)
    ? [...new Set<unknown>(classes)].map((named) => [(named as Class | undefined)?.name, named])
    : isPlainObject(classes) && Object.entries(classes);
  const named = new Map((entries || []) as [string, Class][]);
  const isUsable = [...named].every(
    ([name, listed]) => name && typeof listed === 'function' && listed.prototype,
  );
  if (entries && isUsable && named.size === entries.length) return named;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'classes',
    value: classes,
    fix: 'List classes with different names, such as jsonCodec({ classes: [Order, Money] }), or name them as { StoredName: Class }.',
  });
}
