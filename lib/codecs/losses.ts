import { isDeepStrictEqual, inspect, types } from 'node:util';
import { ownerOf, type Call } from '../engine/call.js';
import type { Class, Codec } from './codec.js';
import { isPlainObject } from '../identity/fingerprint.js';
import { classOf, decoratedAs, hidesState, isRoot, standInsFor } from './classes.js';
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
  readonly place: Place;
}

/** A part of a value, and the way to it: a field's name, or a position in a collection. */
interface Place {
  readonly value: unknown;
  readonly parent?: Place;
  readonly key?: string | symbol | number;
}

/** Every codec is expected to keep these. */
const DATA_CLASSES = new Set(['Array', 'Date', 'Map', 'Set', 'Buffer', 'Uint8Array']);
/** Says that an entity's fields are accessors, which those of a replayed one are not. */
const MIKRO_ORM_FLAG = '__gettersDefined';

/**
 * The first way in which a replay of `root` would differ from it. `replay` decodes what the codec
 * wrote, and is left out if the codec failed. Plain data is judged without calling it. Only the
 * fields that a codec reads are read, so a lazy relation is not loaded.
 */
export function findLoss(
  root: unknown,
  codec: Codec,
  type: Class | undefined,
  replay?: () => unknown,
): Loss | undefined {
  const isCustom = codec.name !== 'json' && codec.name !== 'v8';
  const isListed = (value: object): boolean =>
    codec.classes?.some((listed) => isExactly(value, listed)) ?? false;
  const visited = new Map<object, 'open' | 'done'>();
  const replayed = new Map<Place, unknown>();
  const replayedMembers = new Map<unknown, unknown[]>();
  /** If the codec failed and nothing else explains that, the first instance is the likely cause. */
  let suspect: Loss | undefined;

  /** What the replay has in this place. */
  function twinAt(place: Place): unknown {
    if (replayed.has(place)) return replayed.get(place);
    const { parent, key } = place;
    let twin = parent ? twinAt(parent) : replay?.();
    if (typeof key === 'number' && isCollection(twin)) {
      if (!replayedMembers.has(twin)) replayedMembers.set(twin, [...twin]);
      twin = replayedMembers.get(twin)?.[key];
    } else if (key !== undefined) {
      twin = Reflect.get(Object(twin), key);
    }
    replayed.set(place, twin);
    return twin;
  }

  function check(place: Place): Loss | undefined {
    const { value } = place;
    if (typeof value === 'function' || typeof value === 'symbol') return { kind: 'code', place };
    if (typeof value !== 'object' || value === null) return undefined;
    if (visited.has(value)) {
      return !replay && visited.get(value) === 'open' ? { kind: 'cycle', place } : undefined;
    }
    visited.set(value, 'open');
    const loss = checkObject(value, place);
    visited.set(value, 'done');
    return loss;
  }

  function checkObject(value: object, place: Place): Loss | undefined {
    if (typeof describeProperty(value, 'then')?.value === 'function') {
      return { kind: 'promise', place };
    }
    if (isPlainObject(value)) return checkFields(value, place, lostField(value, true));
    if (isBuiltInData(value)) return checkBuiltIn(value, place);

    const standIns = standInsFor(value);
    if (!standIns.some(isRoot)) return checkInstance(value, place, standIns);
    return checkFields(value, place, lostField(value, false));
  }

  function checkBuiltIn(value: object, place: Place): Loss | undefined {
    const name = classNameOf(value);
    const isTrusted = isCustom && isListed(value);
    if (!isTrusted && !DATA_CLASSES.has(name) && classNameOf(twinAt(place)) !== name) {
      if (replay) return { kind: 'state', place };
      suspect ??= { kind: 'state', place };
    }
    const added = isTrusted ? undefined : addedField(value);
    if (added !== undefined && !(added in Object(twinAt(place)))) return fieldLoss(place, added);

    let key = 0;
    for (const member of isCollection(value) ? value : []) {
      const loss = check({ value: member, parent: place, key: key++ });
      if (loss) return loss;
    }
    return undefined;
  }

  function checkInstance(value: object, place: Place, standIns: object[]): Loss | undefined {
    if (isCustom && isListed(value)) return checkFields(value, place, undefined, true);

    const isTyped = isExactly(value, type);
    const twin = twinAt(place);
    if (!isTyped && !isListed(value) && saveLibraryValue(value)) {
      // By name, since it may be restored by another copy of its library.
      if (classNameOf(twin) === classNameOf(value)) return compareJson(value, twin, place);
      if (replay) return { kind: 'class', place };
      suspect ??= { kind: 'class', place };
      return undefined;
    }

    const prototype = Object.getPrototypeOf(value) as object;
    const isRevived = standIns.includes(Object.getPrototypeOf(Object(twin)) as object);
    // The app's codec built it. That is not known of `type`, which we may have applied ourselves.
    if (isCustom && isRevived && !isTyped) {
      return checkFields(value, place, undefined, true) ?? compareJson(value, twin, place);
    }
    if (hidesState(prototype)) return { kind: 'state', place };
    if (!replay) suspect ??= { kind: 'class', place };
    else if (!isRevived) return { kind: 'class', place };
    return (
      checkFields(value, place, lostField(value, false)) ??
      (replay && compareJson(value, twin, place))
    );
  }

  /** A function that is a field of an object which the app's codec rebuilds is the codec's business. */
  function checkFields(
    value: object,
    place: Place,
    lost: string | symbol | undefined,
    isRebuilt = false,
  ): Loss | undefined {
    if (lost !== undefined) return fieldLoss(place, lost);
    for (const [key, member] of readFields(value)) {
      // Such as the `constructor` that each Decimal has as a field.
      if (typeof member === 'function' && (isRebuilt || isInherited(value, key))) continue;
      const loss =
        typeof member === 'function'
          ? fieldLoss(place, key)
          : check({ value: member, parent: place, key });
      if (loss) return loss;
    }
    return undefined;
  }

  return check({ value: root }) ?? suspect;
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

function fieldLoss(parent: Place, key: string | symbol): Loss {
  return { kind: 'field', place: { value: parent.value, parent, key } };
}

/** Finds state that no field shows, such as an ORM's note that a relation is not loaded. */
function compareJson(value: object, twin: unknown, place: Place): Loss | undefined {
  if (!describeProperty(value, 'toJSON')) return undefined;
  const json = jsonOf(value);
  if (json === undefined || isDeepStrictEqual(json, jsonOf(twin))) return undefined;
  // One that holds the time differs even from itself.
  return isDeepStrictEqual(json, jsonOf(value)) ? { kind: 'state', place } : undefined;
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
function lostField(value: object, isPlain: boolean): string | symbol | undefined {
  return Reflect.ownKeys(value).find((field) => {
    const isEnumerable = Object.prototype.propertyIsEnumerable.call(value, field);
    // Libraries keep their bookkeeping under symbols that are not enumerable. Prisma adds `inspect`.
    if (typeof field === 'symbol') return isEnumerable && field !== inspect.custom;
    if (isEnumerable || field === MIKRO_ORM_FLAG) return false;
    // Such a field is not data, but a `toJSON` may be what hides a password.
    return isPlain ? field === 'toJSON' : !isInherited(value, field);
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
export function describeLoss(
  call: Call,
  { kind, place }: Loss,
  codec: Codec,
  type?: Class,
): string {
  const { value, parent, key } = place;
  const isField = kind !== 'field' && typeof key === 'string' && !isPlainObject(parent?.value);
  const where = `at ${pathOf(place)}${isField ? ` (in ${classNameOf(parent?.value)})` : ''}`;
  const start = `A result of ${ownerOf(call)} cannot be kept. It holds`;
  const instance = `${start} an instance of ${classNameOf(value)} ${where}`;
  switch (kind) {
    case 'class':
      return `${instance}, which would replay without its class. ${howToName(call, place, codec, type)}`;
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

function howToName({ step }: Call, place: Place, codec: Codec, type?: Class): string {
  const { value, parent } = place;
  const name = classNameOf(value);
  const declared = classOf(Object.getPrototypeOf(value) as object);
  // A Mongoose document cannot be revived from its fields, so naming its class would not help.
  if ('$isNew' in Object(value)) {
    return 'Return its toObject(). Only jsonCodec keeps a Mongoose document, and only a saved one that is not from useDb().';
  }
  if (declared && decoratedAs(name).some((other) => other !== declared)) {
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
function pathOf(place: Place): string {
  let path = '';
  for (let at = place; at.parent; at = at.parent) {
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
