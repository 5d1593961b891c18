// What can be known of the app's classes without a list. Names are looked up in the registries that
// decorators fill when a class is declared, so a process that never stored a value finds its class too.
import type { Class } from './codec.js';
import { findLoaded, isBundled, rescanModules } from './modules.js';

/** For each class, its decorated properties. A decorator on the class itself is under `undefined`. */
type Decorators = Map<unknown, Map<string | undefined, unknown>>;

interface OrmGlobals {
  typeormMetadataArgsStorage?: Partial<Record<'tables' | 'columns', { target: unknown }[]>>;
  'mikro-orm-metadata'?: Record<string, { class?: unknown }>;
}

const TRANSFORMER = /\/class-transformer\/(?:cjs\/)?storage\.js$/;
const DECORATOR_KINDS = ['exclude', 'expose', 'transform', 'type'];
/** A built-in class, or `#private` members as written or as tsc, SWC, Babel and esbuild lower them. */
const PRIVATE_STATE =
  /\[native code\]|\bthis\.#|[{;}]\s*#[\w$]+\s*[=;}]|_class_?private_?field|__private(?:Get|Add)/i;
/** A shorter name may be a minifier's, and belong to another class in the next build. */
const MIN_NAME_LENGTH = 3;

const privateStateCache = new WeakMap<object, boolean>();
const seenPrototypes = new WeakSet<object>();
const frameworkClasses = new Set<unknown>();

/** Registers classes that have only fields, but that the framework recognises with `instanceof`. */
export function reviveByName(classes: Class[]): void {
  for (const each of classes) frameworkClasses.add(each);
}

/** The prototype of the one decorated class that has this name, if it can be revived. */
export function findDecorated(name: string): object | undefined {
  if (name.length < MIN_NAME_LENGTH) return undefined;
  const [only, ...others] = decoratedClassesNamed(name);
  const prototype = only?.prototype as object | undefined;
  return prototype && others.length === 0 && !hasPrivateState(prototype) ? prototype : undefined;
}

export function decoratedClassesNamed(name: string): Class[] {
  const { typeormMetadataArgsStorage: typeOrm, 'mikro-orm-metadata': mikroOrm = {} } =
    globalThis as OrmGlobals;
  const targets = new Set([
    ...frameworkClasses,
    ...findTransformerDecorators().flatMap((decorators) => [...(decorators?.keys() ?? [])]),
    ...[...(typeOrm?.tables ?? []), ...(typeOrm?.columns ?? [])].map(({ target }) => target),
    ...Object.values(mikroOrm).map((entity) => entity.class),
  ]);
  return [...targets].filter(
    (target): target is Class => typeof target === 'function' && target.name === name,
  );
}

/**
 * The prototypes that an instance may replay with, nearest first: its own, and then the parent of
 * each class that adds nothing. If none adds anything, the last is `Object.prototype`.
 */
export function replayPrototypes(instance: object): object[] {
  let prototype = Object.getPrototypeOf(instance) as object;
  // A class that is new here may have brought its libraries with it.
  if (!seenPrototypes.has(prototype)) rescanModules();
  seenPrototypes.add(prototype);

  const prototypes = [prototype];
  while (!isObjectPrototype(prototype) && addsNothing(prototype, instance)) {
    prototype = Object.getPrototypeOf(prototype) as object;
    // A subclass does not inherit @Expose() or @Exclude() on a class, and must not gain it.
    const parent = classOf(prototype);
    if (findTransformerDecorators().some((kind) => kind?.get(parent)?.has(undefined))) break;
    prototypes.push(prototype);
  }
  return prototypes;
}

/** Not a comparison with `Object.prototype`, which differs between realms such as Jest's. */
export function isObjectPrototype(prototype: object): boolean {
  return Object.getPrototypeOf(prototype) === null;
}

/**
 * Whether the class or a parent is built in, or has `#private` members. No reflection shows those,
 * so this reads the source.
 */
export function hasPrivateState(prototype: object): boolean {
  if (isObjectPrototype(prototype)) return false;
  let hasState = privateStateCache.get(prototype);
  if (hasState === undefined) {
    hasState =
      declaresPrivateState(prototype) ||
      hasPrivateState(Object.getPrototypeOf(prototype) as object);
    privateStateCache.set(prototype, hasState);
  }
  return hasState;
}

export function classOf(prototype: object): Class | undefined {
  const own: unknown = Object.getOwnPropertyDescriptor(prototype, 'constructor')?.value;
  return typeof own === 'function' ? (own as Class) : undefined;
}

function declaresPrivateState(prototype: object): boolean {
  const own = classOf(prototype);
  return own !== undefined && PRIVATE_STATE.test(Function.prototype.toString.call(own));
}

/**
 * Whether the class has no methods, private state or decorators, so that an instance loses nothing
 * without it. False when in doubt, since class-transformer leaves no mark on the class itself.
 */
function addsNothing(prototype: object, instance: object): boolean {
  const own = classOf(prototype);
  if (!own || Reflect.ownKeys(prototype).length > 1 || declaresPrivateState(prototype)) {
    return false;
  }
  if (frameworkClasses.has(own) || isBundled()) return false;
  const kinds = findTransformerDecorators();
  // class-transformer is not among the loaded files, but may be bundled. So any decorator counts.
  if (kinds.length === 0) return !hasDecoratedField(prototype, instance);
  return kinds.every((kind) => kind?.has(own) === false);
}

/** The compiler records the type of a field that has any decorator, in an app that uses Nest. */
function hasDecoratedField(prototype: object, instance: object): boolean {
  const { hasOwnMetadata } = Reflect as {
    hasOwnMetadata?: (key: string, target: object, field: string) => boolean;
  };
  return Object.keys(instance).some((field) => hasOwnMetadata?.('design:type', prototype, field));
}

/** One map for each kind of decorator in each loaded class-transformer, or undefined where it is not where we expect it. */
function findTransformerDecorators(): (Decorators | undefined)[] {
  return findLoaded<{ defaultMetadataStorage?: Record<string, unknown> }>(TRANSFORMER).flatMap(
    ({ defaultMetadataStorage: storage }) =>
      DECORATOR_KINDS.map((kind) => {
        const decorators = storage?.[`_${kind}Metadatas`];
        return decorators instanceof Map ? (decorators as Decorators) : undefined;
      }),
  );
}
