/** A read of a `#private` field, as written or as TypeScript, SWC, Babel and esbuild compile it. */
const PRIVATE_READ =
  /\.#[\p{ID_Continue}$]+(?![\p{ID_Continue}$(])|class_?private_?field_?get|__privateGet/iu;

interface Traits {
  readonly hasPrivateFields: boolean;
  /** Methods or getters, which may read a closure or a WeakMap. */
  readonly hasMembers: boolean;
}

const NO_TRAITS: Traits = { hasPrivateFields: false, hasMembers: false };
const traitsByPrototype = new WeakMap<object, Traits>();

/** Whether two such objects may differ although their fields are the same. */
export function hasHiddenState(value: object): boolean {
  const { hasPrivateFields, hasMembers } = traitsOf(Object.getPrototypeOf(value) as object | null);
  const shown = Object.keys(value).length;
  return hasPrivateFields || Reflect.ownKeys(value).length > shown || (shown === 0 && hasMembers);
}

function traitsOf(prototype: object | null): Traits {
  const base = prototype && (Object.getPrototypeOf(prototype) as object | null);
  if (!prototype || !base) return NO_TRAITS;
  let traits = traitsByPrototype.get(prototype);
  if (!traits) {
    const inherited = traitsOf(base);
    traits = {
      // No reflection shows a private field, but the class's source does.
      hasPrivateFields:
        inherited.hasPrivateFields ||
        (typeof prototype.constructor === 'function' &&
          PRIVATE_READ.test(Function.prototype.toString.call(prototype.constructor))),
      hasMembers:
        inherited.hasMembers || Reflect.ownKeys(prototype).some((name) => name !== 'constructor'),
    };
    traitsByPrototype.set(prototype, traits);
  }
  return traits;
}
