import { types } from 'node:util';
import { isPlainObject } from '../identity/fingerprint.js';
import type { Class, Codec } from '../engine/values.js';
import { classNameOf, isExactly } from './instances.js';

/** Something that a value has, and its replay would not. */
export interface Loss {
  /**
   * `class`: the class is not revived. `promise`: what it resolves to is not stored.
   * `state`: the object keeps data outside its fields. `field`: one field is dropped.
   */
  readonly kind: 'class' | 'promise' | 'state' | 'field';
  /** The class of the object at `path`, or for a field of the object that has it. */
  readonly className: string;
  /** Such as `result.lines[].total`. */
  readonly path: string;
  /** The class of the object that holds this one, unless that is plain data. */
  readonly holder?: string;
  /** It would replay as plain data, so a serializer would not hide its fields. */
  readonly isUnnamed?: boolean;
}

/** An object, and the way to it. A member of a collection has no `field`. */
interface Place {
  readonly value: object;
  readonly parent?: Place;
  readonly field?: string | symbol;
}

const DATA_CLASSES = new Set(['Array', 'Date', 'Map', 'Set', 'Buffer', 'Uint8Array']);
const V8_CLASSES =
  /^(?:RegExp|ArrayBuffer|DataView|(?:Big)?(?:Int|Uint|Float)\d+(?:Clamped)?Array)$/;
/** A built-in class, or `#private` members as written or as tsc, SWC, Babel and esbuild lower them. */
const HIDDEN_STATE = /\[native code\]|\bthis\.#|_class_?private_?field|__private(?:Get|Add)/i;

const hidesStateCache = new WeakMap<object, boolean>();

/**
 * Each way in which a replay of `root` would differ from it, outermost first. It reads only the
 * fields that a codec reads, so a lazy relation is not loaded.
 */
export function* findLosses(root: unknown, codec: Codec, type?: Class): Generator<Loss> {
  if (typeof root !== 'object' || root === null) return;
  const { classes } = codec;
  const isV8 = codec.name === 'v8';
  const revivesByItself = classes !== undefined && codec.name !== 'json';
  const isNamed = ({ value, parent }: Place): boolean =>
    classes
      ? isExactly(value, type) || classes.some((named) => isExactly(value, named))
      : isExactly(value, type) && (!parent || (parent.value === root && Array.isArray(root)));

  // A Map visits what is added while it is iterated, each value once, so cycles end.
  const places = new Map<object, Place>().set(root, { value: root });
  const visit = (value: unknown, parent: Place, field?: string): void => {
    if (typeof value !== 'object' || value === null || places.has(value)) return;
    places.set(value, { value, parent, field });
  };

  for (const place of places.values()) {
    const { value } = place;
    const isPlain = isPlainObject(value);
    const isCollection =
      !isPlain && (Array.isArray(value) || types.isMap(value) || types.isSet(value));

    if (isCollection || (!isPlain && (types.isDate(value) || types.isUint8Array(value)))) {
      if (!DATA_CLASSES.has(classNameOf(value))) {
        if (!(revivesByItself && isNamed(place))) yield lossAt(place, 'state');
      } else if (!(isV8 && Array.isArray(value))) {
        const field = addedField(value);
        if (field !== undefined) yield lossAt({ value, parent: place, field }, 'field');
      }
      if (isCollection) for (const member of value as Iterable<unknown>) visit(member, place);
      continue;
    }

    if (!isPlain && !isNamed(place)) {
      if (isV8 && V8_CLASSES.test(classNameOf(value))) continue;
      yield { ...lossAt(place, faultOf(value) ?? 'class'), isUnnamed: true };
      continue;
    }

    const fields = Object.keys(value);
    let hasFunction = false;
    for (const field of fields) {
      const member = (value as Record<string, unknown>)[field];
      hasFunction ||= typeof member === 'function';
      visit(member, place, field);
    }
    if (isPlain ? !hasFunction && !hasOtherKeys(value, fields.length) : revivesByItself) continue;

    const fault = faultOf(value);
    if (fault) yield lossAt(place, fault);
    else {
      for (const field of lostFields(value)) yield lossAt({ value, parent: place, field }, 'field');
    }
  }
}

/** What naming the object's class would not mend. */
function faultOf(value: object): 'promise' | 'state' | undefined {
  if (typeof describeProperty(value, 'then')?.value === 'function') return 'promise';
  return hidesState(Object.getPrototypeOf(value) as object | null) ? 'state' : undefined;
}

/** No reflection shows `#private` fields, so this reads the source of the class and its parents. */
function hidesState(prototype: object | null): boolean {
  const parent = prototype && (Object.getPrototypeOf(prototype) as object | null);
  if (!prototype || !parent) return false;
  let hides = hidesStateCache.get(prototype);
  if (hides === undefined) {
    const own: unknown = Object.getOwnPropertyDescriptor(prototype, 'constructor')?.value;
    const source = typeof own === 'function' ? Function.prototype.toString.call(own) : '';
    hides = HIDDEN_STATE.test(source) || hidesState(parent);
    hidesStateCache.set(prototype, hides);
  }
  return hides;
}

/** A field beside a collection's members or a date's time, such as a list's `total`. */
function addedField(value: object): string | undefined {
  // Its keys are one for each byte.
  if (types.isUint8Array(value)) return undefined;
  // Indexes are listed first.
  const last = Object.keys(value).at(-1);
  return Array.isArray(value) && Number.isInteger(Number(last)) ? undefined : last;
}

function hasOtherKeys(value: object, enumerable: number): boolean {
  return (
    Object.getOwnPropertyNames(value).length > enumerable ||
    Object.getOwnPropertySymbols(value).length > 0
  );
}

function lostFields(value: object): (string | symbol)[] {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return Reflect.ownKeys(value).filter((field) => {
    const own = Object.getOwnPropertyDescriptor(value, field) ?? {};
    // Libraries keep their bookkeeping under symbols that are not enumerable.
    if (typeof field === 'symbol') return own.enumerable;
    if (own.enumerable && typeof own.value !== 'function') return false;
    // The prototype stands in for a lazy relation of TypeORM's, and for the `constructor` of a Decimal.
    const inherited = describeProperty(prototype, field);
    return own.get ? !inherited?.get : own.value !== inherited?.value;
  });
}

/** Looks a property up, and calls no getter. */
function describeProperty(object: object | null, name: string): PropertyDescriptor | undefined {
  if (object === null) return undefined;
  return (
    Object.getOwnPropertyDescriptor(object, name) ??
    describeProperty(Object.getPrototypeOf(object) as object | null, name)
  );
}

function lossAt(place: Place, kind: Loss['kind']): Loss {
  const holder = kind === 'field' || place.field === undefined ? undefined : place.parent?.value;
  return {
    kind,
    className: classNameOf(place.value),
    path: pathOf(place),
    holder: holder && !isPlainObject(holder) ? classNameOf(holder) : undefined,
  };
}

/** It goes to the log, so it shows no index, no key of a Map, and no field name that looks like data. */
function pathOf(place: Place): string {
  let path = '';
  for (let at = place; at.parent; at = at.parent) {
    const { field, parent } = at;
    if (field !== undefined) {
      const isName = typeof field === 'string' && /^[A-Za-z_$]{1,40}\d?$/.test(field);
      path = `.${isName ? field : '*'}${path}`;
    } else if (!parent.parent || !types.isMap(parent.parent.value)) {
      // A Map's member is reached through a pair, which the path leaves out.
      path = `[]${path}`;
    }
  }
  return `result${path}`;
}
