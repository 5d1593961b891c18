/** An object whose canonical text may not say all that it holds. */
export interface HiddenState {
  readonly className: string;
  /** It has state, and shows none. Any two of its class look alike. */
  readonly isOpaque: boolean;
}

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

export function hiddenStateOf(value: object, showsFields: boolean): HiddenState | undefined {
  const { hasPrivateFields, hasMembers } = traitsOf(Object.getPrototypeOf(value) as object | null);
  const hasState = hasPrivateFields || Reflect.ownKeys(value).length > Object.keys(value).length;
  if (!hasState && (showsFields || !hasMembers)) return undefined;
  const className = (value.constructor as { name?: string } | undefined)?.name;
  return { className: className || 'an unnamed class', isOpaque: hasState && !showsFields };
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
