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
const HIDDEN_STATE =
  /\[native code\]|\bthis\.#|[{;}]\s*#[\w$]+\s*[=;}]|_class_?private_?field|__private(?:Get|Add)/i;
/** A minifier hands out shorter names, and to other classes in each build. */
const MIN_NAME_LENGTH = 3;

const hidesStateCache = new WeakMap<object, boolean>();
const seen = new WeakSet<object>();
const frameworkClasses = new Set<unknown>();

/** For classes that look like plain data, but that the framework tells from it. */
export function reviveByName(classes: Class[]): void {
  for (const each of classes) frameworkClasses.add(each);
}

/** The prototype of the one decorated class that has this name, if it can be revived. */
export function findDecorated(name: string): object | undefined {
  if (name.length < MIN_NAME_LENGTH) return undefined;
  const [only, ...others] = decoratedAs(name);
  const prototype = only?.prototype as object | undefined;
  return prototype && others.length === 0 && !hidesState(prototype) ? prototype : undefined;
}

export function decoratedAs(name: string): Class[] {
  const { typeormMetadataArgsStorage: typeOrm, 'mikro-orm-metadata': mikroOrm = {} } =
    globalThis as OrmGlobals;
  const targets = new Set([
    ...frameworkClasses,
    ...transformerDecorators().flatMap((decorators) => [...(decorators?.keys() ?? [])]),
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
export function standInsFor(instance: object): object[] {
  let prototype = Object.getPrototypeOf(instance) as object;
  // A class that is new here may have brought its libraries with it.
  if (!seen.has(prototype)) rescanModules();
  seen.add(prototype);

  const standIns = [prototype];
  while (!isRoot(prototype) && addsNothing(prototype, instance)) {
    prototype = Object.getPrototypeOf(prototype) as object;
    // A subclass does not inherit @Expose() or @Exclude() on a class, and must not gain it.
    const parent = classOf(prototype);
    if (transformerDecorators().some((kind) => kind?.get(parent)?.has(undefined))) break;
    standIns.push(prototype);
  }
  return standIns;
}

/** Not a comparison with `Object.prototype`, which differs between realms such as Jest's. */
export function isRoot(prototype: object): boolean {
  return Object.getPrototypeOf(prototype) === null;
}

/** No reflection shows `#private` fields, so this reads the source of the class and its parents. */
export function hidesState(prototype: object): boolean {
  if (isRoot(prototype)) return false;
  let hides = hidesStateCache.get(prototype);
  if (hides === undefined) {
    hides = declaresState(prototype) || hidesState(Object.getPrototypeOf(prototype) as object);
    hidesStateCache.set(prototype, hides);
  }
  return hides;
}

export function classOf(prototype: object): Class | undefined {
  const own: unknown = Object.getOwnPropertyDescriptor(prototype, 'constructor')?.value;
  return typeof own === 'function' ? (own as Class) : undefined;
}

function declaresState(prototype: object): boolean {
  const own = classOf(prototype);
  return own !== undefined && HIDDEN_STATE.test(Function.prototype.toString.call(own));
}

/** False also if that is not certain: class-transformer leaves no mark on a class that it decorates. */
function addsNothing(prototype: object, instance: object): boolean {
  const own = classOf(prototype);
  if (!own || Reflect.ownKeys(prototype).length > 1 || declaresState(prototype)) return false;
  if (frameworkClasses.has(own) || isBundled()) return false;
  const kinds = transformerDecorators();
  // With no copy in sight, the app may still have bundled one, so any decorator could be its.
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

/** Those of every loaded copy. A kind is undefined if that copy keeps it in a way that we do not know. */
function transformerDecorators(): (Decorators | undefined)[] {
  return findLoaded<{ defaultMetadataStorage?: Record<string, unknown> }>(TRANSFORMER).flatMap(
    ({ defaultMetadataStorage: storage }) =>
      DECORATOR_KINDS.map((kind) => {
        const decorators = storage?.[`_${kind}Metadatas`];
        return decorators instanceof Map ? (decorators as Decorators) : undefined;
      }),
  );
}
