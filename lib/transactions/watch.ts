// Neither library says in time how a transaction has ended, so the methods that open one are wrapped.
import { Enclosure, type Verdict } from '../engine/enclosure.js';
import { isThenable } from '../callbacks.js';
import { isDoomed, isRefusedCommit } from './commit-status.js';

type Method = (this: unknown, ...args: unknown[]) => unknown;

/** How to read a method that opens a transaction, and calls the first function among its arguments in it. */
interface Opener {
  /** The new transaction. It is called inside the callback, with the callback's first argument. */
  opened(given: unknown): unknown;
  /** For a savepoint: the transaction around it. It is called before the method. */
  outer?(): unknown;
}

/** One run of the callback of a transaction or a savepoint. */
export interface Scope {
  readonly tx: object;
  readonly enclosure: Enclosure;
  /** Higher for one that began later. */
  readonly order: number;
  /** `doomed`: the callback has returned, but the COMMIT will be a rollback. */
  stage: 'running' | 'returned' | 'doomed' | 'threw';
}

const scopes = new WeakMap<object, Scope>();
const ended = new WeakSet<object>();
const wrappers = new WeakSet<Method>();
let count = 0;

/** The innermost scope of a transaction, if it was opened by a watched method and has not ended. */
export function scopeOf(tx: unknown): Scope | undefined {
  return scopes.get(tx as object);
}

/** Work that a transaction has not waited for may still have it in its context. A pool may open another on the same object. */
export function hasEnded(tx: unknown): boolean {
  return ended.has(tx as object) && !scopeOf(tx);
}

/** Does nothing if there is no such method, or if it is watched already. */
export function watchOpener(owner: object, name: string, opener: Opener): void {
  const method = Reflect.get(owner, name) as Method | undefined;
  if (typeof method !== 'function' || wrappers.has(method)) return;
  const wrapper: Method = function (...args) {
    const index = args.findIndex((arg) => typeof arg === 'function');
    if (index < 0) return method.apply(this, args);
    const open = (callback: Method): unknown =>
      method.apply(this, Object.assign([...args], { [index]: callback }));
    return follow(open, args[index] as Method, opener);
  };
  wrappers.add(wrapper);
  Object.defineProperty(owner, name, { value: wrapper, writable: true, configurable: true });
}

/** Ends the keys before it settles, so that a retry which comes at once finds them done or free. */
async function follow(
  open: (callback: Method) => unknown,
  callback: Method,
  opener: Opener,
): Promise<unknown> {
  const outer = scopeOf(opener.outer?.());
  let scope = undefined as Scope | undefined;
  const watched: Method = (...args) => {
    const start = (): unknown => {
      scope = enter(opener.opened(args[0]));
      return scope ? runIn(scope, () => callback(...args)) : callback(...args);
    };
    // A driver calls again after a transient error, which has undone the earlier run.
    return scope ? leave(scope, 'undone', outer).then(start) : start();
  };

  let result: unknown;
  try {
    result = await open(watched);
  } catch (error) {
    const mayHaveCommitted = scope?.stage === 'returned' && !outer && !isRefusedCommit(error);
    if (scope) await leave(scope, mayHaveCommitted ? 'unknown' : 'undone', outer);
    throw error;
  }
  if (scope) await leave(scope, scope.stage === 'returned' ? 'stands' : 'undone', outer);
  return result;
}

function enter(tx: unknown): Scope | undefined {
  if (Object(tx) !== tx) return undefined;
  const scope: Scope = {
    tx: tx as object,
    enclosure: new Enclosure(),
    order: ++count,
    stage: 'running',
  };
  scopes.set(scope.tx, scope);
  // TypeORM's own savepoints keep the manager, so the app's ambient writes are inside them too.
  if ('queryRunner' in scope.tx) {
    watchOpener(scope.tx, 'transaction', { opened: () => tx, outer: () => tx });
  }
  return scope;
}

/** A synchronous callback stays so, as SQLite's drivers demand. */
function runIn(scope: Scope, callback: () => unknown): unknown {
  const threw = (error: unknown): never => {
    scope.stage = 'threw';
    throw error;
  };
  const returned = (result: unknown): unknown => {
    scope.stage = 'returned';
    return result;
  };
  const checked = async (result: unknown): Promise<unknown> => {
    returned(result);
    if (scope.enclosure.isAwaited && (await isDoomed(scope.tx))) scope.stage = 'doomed';
    return result;
  };
  try {
    const result = callback();
    return isThenable(result) ? Promise.resolve(result).then(checked, threw) : returned(result);
  } catch (error) {
    return threw(error);
  }
}

async function leave(scope: Scope, verdict: Verdict, outer?: Scope): Promise<void> {
  const { tx, enclosure } = scope;
  if (scopes.get(tx) === scope) {
    if (outer?.tx === tx) scopes.set(tx, outer);
    else if (scopes.delete(tx)) ended.add(tx);
  }
  // What a savepoint has kept, the transaction around it can still undo.
  const isPassedOn =
    verdict === 'stands' &&
    enclosure.isAwaited &&
    outer?.enclosure.onEnd((last) => enclosure.end(last));
  if (!isPassedOn) await enclosure.end(verdict);
}

/** Ends once all have ended. If they disagree, part of the work may stand, so nobody knows. */
export function allOf(enclosures: Enclosure[]): Enclosure {
  const whole = new Enclosure();
  const verdicts: Verdict[] = [];
  const open = enclosures.filter((enclosure) =>
    enclosure.onEnd(async (verdict): Promise<boolean> => {
      if (verdicts.push(verdict) < open.length) return true;
      return whole.end(verdicts.every((each) => each === verdict) ? verdict : 'unknown');
    }),
  );
  return whole;
}
