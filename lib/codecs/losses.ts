import { isDeepStrictEqual, inspect, types } from 'node:util';
import { ownerOf, type Call } from '../engine/call.js';
import type { Class, Codec } from './codec.js';
import { isPlainObject } from '../identity/fingerprint.js';
import {
  classOf,
  decoratedClassesNamed,
  hasPrivateState,
  isObjectPrototype,
  replayPrototypes,
} from './classes.js';
import { classNameOf, isCollection, isExactly, readFields } from './instances.js';
import { saveLibraryValue } from './library-values.js';

/** Something that a value has, and its replay would not. */
export interface Loss {
  /**
   * `class`: the class is not revived. `promise`: what it resolves to is not stored.
   * `state`: the object keeps data outside its fields. `field`: one field is dropped.
   * `code`: a function or a symbol. `cycle`: the object contains itself.
   */
  readonly kind: 'class' | 'promise' | 'state' | 'field' | 'code' | 'cycle';
  readonly part: Part;
}

/** A part of a value, and the way to it: a field's name, or a position in a collection. */
interface Part {
  readonly value: unknown;
  readonly parent?: Part;
  readonly key?: string | symbol | number;
}

/** Every codec is expected to keep these. */
const DATA_CLASSES = new Set(['Array', 'Date', 'Map', 'Set', 'Buffer', 'Uint8Array']);
/** Says that an entity's fields are accessors, which those of a replayed one are not. */
const MIKRO_ORM_FLAG = '__gettersDefined';

/**
 * The first way in which a replay of `value` would differ from it. `decode` reads back what the codec
 * wrote, and is only called for a value that is not plain data. Leave it out if the codec threw, to
 * learn why. Only the fields that a codec reads are read, so a lazy relation is not loaded.
 */
export function findLoss(
  value: unknown,
  codec: Codec,
  type: Class | undefined,
  decode?: () => unknown,
): Loss | undefined {
  const search = new LossSearch(codec, type, decode && new Replay(decode));
  return search.check({ value }) ?? search.likelyCause;
}

/** The value as a retry would get it. It is decoded when a part of it is first asked for. */
class Replay {
  private readonly parts = new Map<Part, unknown>();
  private readonly members = new Map<unknown, unknown[]>();

  constructor(private readonly decode: () => unknown) {}

  /** What the replay has where the value has this part. */
  at(part: Part): unknown {
    if (!this.parts.has(part)) {
      const { parent, key } = part;
      this.parts.set(part, parent ? this.member(this.at(parent), key) : this.decode());
    }
    return this.parts.get(part);
  }

  private member(holder: unknown, key: Part['key']): unknown {
    if (typeof key !== 'number' || !isCollection(holder)) {
      return Reflect.get(Object(holder), key as PropertyKey);
    }
    if (!this.members.has(holder)) this.members.set(holder, [...holder]);
    return this.members.get(holder)?.[key];
  }
}

/** One walk over a value. There is no `replay` if the codec threw. */
class LossSearch {
  /** If the codec threw and nothing else explains that, the first instance is blamed. */
  likelyCause?: Loss;
  private readonly visited = new Map<object, 'open' | 'done'>();
  private readonly isAppCodec: boolean;

  constructor(
    private readonly codec: Codec,
    private readonly type: Class | undefined,
    private readonly replay: Replay | undefined,
  ) {
    this.isAppCodec = codec.name !== 'json' && codec.name !== 'v8';
  }

  check(part: Part): Loss | undefined {
    const { value } = part;
    if (typeof value === 'function' || typeof value === 'symbol') return { kind: 'code', part };
    if (typeof value !== 'object' || value === null) return undefined;
    const visit = this.visited.get(value);
    // A codec that did not throw has kept the cycle.
    if (visit) return visit === 'open' && !this.replay ? { kind: 'cycle', part } : undefined;
    this.visited.set(value, 'open');
    const loss = this.checkObject(value, part);
    this.visited.set(value, 'done');
    return loss;
  }

  private checkObject(value: object, part: Part): Loss | undefined {
    if (typeof describeProperty(value, 'then')?.value === 'function') {
      return { kind: 'promise', part };
    }
    if (isPlainObject(value)) return this.checkFields(value, part);
    if (isBuiltInData(value)) return this.checkBuiltIn(value, part);

    const prototypes = replayPrototypes(value);
    // A class that adds nothing to its fields may replay as plain data.
    if (prototypes.some(isObjectPrototype)) return this.checkFields(value, part);
    return this.checkInstance(value, part, prototypes);
  }

  private checkBuiltIn(value: object, part: Part): Loss | undefined {
    if (!(this.isAppCodec && this.isListed(value))) {
      const name = classNameOf(value);
      const isKept = DATA_CLASSES.has(name) || classNameOf(this.replay?.at(part)) === name;
      const loss = isKept ? undefined : this.confirm({ kind: 'state', part });
      if (loss) return loss;
      const added = addedField(value);
      if (added !== undefined && !(added in Object(this.replay?.at(part)))) {
        return fieldLoss(part, added);
      }
    }

    let key = 0;
    for (const member of isCollection(value) ? value : []) {
      const loss = this.check({ value: member, parent: part, key: key++ });
      if (loss) return loss;
    }
    return undefined;
  }

  private checkInstance(value: object, part: Part, prototypes: object[]): Loss | undefined {
    const isListed = this.isListed(value);
    if (this.isAppCodec && isListed) return this.checkRebuiltFields(value, part);

    const isTyped = isExactly(value, this.type);
    const replayed = this.replay?.at(part);
    if (!isTyped && !isListed && saveLibraryValue(value)) {
      // By name, since it may be restored by another copy of its library.
      return classNameOf(replayed) === classNameOf(value)
        ? compareJson(value, replayed, part)
        : this.confirm({ kind: 'class', part });
    }

    const isRevived = prototypes.includes(Object.getPrototypeOf(Object(replayed)) as object);
    // The app's codec built it. That is not known of `type`, which we may have applied ourselves.
    if (this.isAppCodec && isRevived && !isTyped) {
      return this.checkRebuiltFields(value, part) ?? compareJson(value, replayed, part);
    }
    if (hasPrivateState(Object.getPrototypeOf(value) as object)) return { kind: 'state', part };
    return (
      (isRevived ? undefined : this.confirm({ kind: 'class', part })) ??
      this.checkFields(value, part) ??
      (this.replay && compareJson(value, replayed, part))
    );
  }

  private checkFields(value: object, part: Part): Loss | undefined {
    const hidden = hiddenField(value);
    if (hidden !== undefined) return fieldLoss(part, hidden);
    for (const [key, member] of readFields(value)) {
      // The prototype may have the same function, as with the `constructor` field of each Decimal.
      if (typeof member === 'function' && isInherited(value, key)) continue;
      const loss =
        typeof member === 'function'
          ? fieldLoss(part, key)
          : this.check({ value: member, parent: part, key });
      if (loss) return loss;
    }
    return undefined;
  }

  /** The app's codec rebuilds this object, so it answers for its functions and hidden fields. */
  private checkRebuiltFields(value: object, part: Part): Loss | undefined {
    for (const [key, member] of readFields(value)) {
      if (typeof member === 'function') continue;
      const loss = this.check({ value: member, parent: part, key });
      if (loss) return loss;
    }
    return undefined;
  }

  /** For a part that the replay lacks. With no replay that proves nothing, so the search goes on. */
  private confirm(loss: Loss): Loss | undefined {
    if (this.replay) return loss;
    this.likelyCause ??= loss;
    return undefined;
  }

  private isListed(value: object): boolean {
    return this.codec.classes?.some((listed) => isExactly(value, listed)) ?? false;
  }
}

function isBuiltInData(value: object): boolean {
  return (
    isCollection(value) ||
    types.isDate(value) ||
    types.isRegExp(value) ||
    types.isArrayBuffer(value) ||
    ArrayBuffer.isView(value) ||
    value instanceof URL
  );
}

function fieldLoss(parent: Part, key: string | symbol): Loss {
  return { kind: 'field', part: { value: parent.value, parent, key } };
}

/** Finds state that no field shows, such as an ORM's note that a relation is not loaded. */
function compareJson(value: object, replayed: unknown, part: Part): Loss | undefined {
  if (!describeProperty(value, 'toJSON')) return undefined;
  const json = jsonOf(value);
  if (json === undefined || isDeepStrictEqual(json, jsonOf(replayed))) return undefined;
  // One that holds the time differs even from itself.
  return isDeepStrictEqual(json, jsonOf(value)) ? { kind: 'state', part } : undefined;
}

function jsonOf(value: unknown): unknown {
  try {
    return JSON.parse(
      JSON.stringify(value, (_, part: unknown) => (typeof part === 'bigint' ? `${part}` : part)),
    );
  } catch {
    return undefined;
  }
}

/** A field beside a collection's members or a date's time, such as a list's `total`. */
function addedField(value: object): string | undefined {
  // Its keys are one for each element.
  if (ArrayBuffer.isView(value)) return undefined;
  // Indexes are listed first.
  const last = Object.keys(value).at(-1);
  return Array.isArray(value) && Number.isInteger(Number(last)) ? undefined : last;
}

/** The first field that no codec sees, and that matters. */
function hiddenField(value: object): string | symbol | undefined {
  return Reflect.ownKeys(value).find((field) => {
    const isEnumerable = Object.prototype.propertyIsEnumerable.call(value, field);
    // Libraries keep their bookkeeping under symbols that are not enumerable. Prisma adds `inspect`.
    if (typeof field === 'symbol') return isEnumerable && field !== inspect.custom;
    if (isEnumerable || field === MIKRO_ORM_FLAG) return false;
    // A plain object's hidden field is not data, but a `toJSON` may be what hides a password.
    return isPlainObject(value) ? field === 'toJSON' : !isInherited(value, field);
  });
}

/** Whether the prototype stands in for this field, as its getter does for a lazy relation. */
function isInherited(value: object, field: string): boolean {
  const inherited = describeProperty(Object.getPrototypeOf(value) as object | null, field);
  if (!inherited || isPlainObject(value)) return false;
  const own = Object.getOwnPropertyDescriptor(value, field);
  return inherited.get !== undefined || (own?.get === undefined && own?.value === inherited.value);
}

/** Looks a property up, and calls no getter. */
function describeProperty(object: object | null, name: string): PropertyDescriptor | undefined {
  if (object === null) return undefined;
  return (
    Object.getOwnPropertyDescriptor(object, name) ??
    describeProperty(Object.getPrototypeOf(object) as object | null, name)
  );
}

/** What would be lost, where, and what to change. */
export function describeLoss(call: Call, { kind, part }: Loss, codec: Codec, type?: Class): string {
  const { value, parent, key } = part;
  const isField = kind !== 'field' && typeof key === 'string' && !isPlainObject(parent?.value);
  const where = `at ${pathOf(part)}${isField ? ` (in ${classNameOf(parent?.value)})` : ''}`;
  const start = `A result of ${ownerOf(call)} cannot be kept. It holds`;
  const instance = `${start} an instance of ${classNameOf(value)} ${where}`;
  switch (kind) {
    case 'class':
      return `${instance}, which would replay without its class. ${howToName(call, part, codec, type)}`;
    case 'promise':
      return `${instance}, a promise whose value would not be replayed. Await it, or leave it out.`;
    case 'state':
      return `${instance}, which keeps data outside its fields, as a built-in class or one with #private members does. Return plain data in its place.`;
    case 'field':
      return `${start} a field of ${classNameOf(value)} ${where}, which a replay would lack: functions, hidden fields and fields added to a built-in are not kept. Return plain data in its place.`;
    case 'code':
      return `${start} a ${typeof value} ${where}, which is not data. Leave it out.`;
    case 'cycle':
      return `${instance}, which contains itself. Leave that reference out, or use v8Codec().`;
  }
}

function howToName({ step }: Call, part: Part, codec: Codec, type?: Class): string {
  const { value, parent } = part;
  const name = classNameOf(value);
  const declared = classOf(Object.getPrototypeOf(value) as object);
  // A Mongoose document cannot be revived from its fields, so naming its class would not help.
  if ('$isNew' in Object(value)) {
    return 'Return its toObject(). Only jsonCodec keeps a Mongoose document, and only a saved one that is not from useDb().';
  }
  if (declared && decoratedClassesNamed(name).some((other) => other !== declared)) {
    return `Another class has that name, so list it as jsonCodec({ classes: { StoredName: ${name} } }), or return plain data.`;
  }
  const list = 'it in jsonCodec({ classes }), or return plain data.';
  if (type) return `The type is ${type.name}, so list ${list}`;
  if (!codec.classes && parent && (parent.parent || !Array.isArray(parent.value))) {
    return `With this codec, type: ${name} does not reach that deep, so list ${list}`;
  }
  return step === undefined
    ? `Set type: ${name}, list ${list}`
    : `Set the step's type, as in step(${JSON.stringify(step)}, fn, { type: ${name} }), list ${list}`;
}

/** It goes to the log, so it shows no index, no key of a Map, and no field name that looks like data. */
function pathOf(part: Part): string {
  let path = '';
  for (let at = part; at.parent; at = at.parent) {
    const { key, parent } = at;
    if (typeof key !== 'number') {
      const isName = typeof key === 'string' && /^[A-Za-z_$]{1,40}\d?$/.test(key);
      path = `.${isName ? key : '*'}${path}`;
    } else if (!parent.parent || !types.isMap(parent.parent.value)) {
      // A Map's member is reached through a pair, which the path leaves out.
      path = `[]${path}`;
    }
  }
  return `result${path}`;
}
