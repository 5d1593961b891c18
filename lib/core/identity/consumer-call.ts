import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import { fingerprintOf, OpaqueValue } from './fingerprint.js';
import { scopeText, storeKeyOf } from './keys.js';
import { pickFingerprint, pickTenant, select, type HandlerRules } from './selectors.js';

/** A message or a method call. */
export interface Consumed {
  /** What selectors are given. */
  readonly inputs: readonly unknown[];
  /** What `fingerprint: true` compares. */
  readonly whole: unknown;
  /** What `tenant` is given. */
  readonly context?: unknown;
}

export function consumerCall(
  rules: HandlerRules,
  key: string,
  consumed: Consumed,
): MaybeAsync<Call> {
  const { settings, origin } = rules;
  return andThen(pickTenant(rules, consumed.context), (tenant) =>
    andThen(scopeOf(rules, consumed.inputs), (scope) =>
      andThen(fingerprintOfCall(rules, consumed), (fingerprint) => ({
        key,
        storeKey: storeKeyOf({ tenant, scope }, origin.process, key),
        fingerprint,
        policy: settings,
        origin,
        hasScope: scope !== undefined,
      })),
    ),
  );
}

function fingerprintOfCall(rules: HandlerRules, { inputs, whole }: Consumed): MaybeAsync<string> {
  const hash = (compared: unknown): string => fingerprintOf([compared], rules.doubts);
  const { fingerprint } = rules.settings;
  if (typeof fingerprint === 'boolean') return fingerprint ? hash(whole) : '';
  return andThen(pickFingerprint(rules, inputs), hash);
}

/** A consumer has no credentials to fall back on, so a scope of its own must resolve. */
function scopeOf(rules: HandlerRules, inputs: readonly unknown[]): MaybeAsync<string | undefined> {
  const { settings, name, doubts, warnOrRefuse } = rules;
  if (!settings.scope) return undefined;
  const pick = (): MaybeAsync<string | undefined> =>
    andThen(select(rules, 'scope', inputs), (scope) => scopeText(scope, doubts));

  return andThen(rules.hasModuleScope ? leniently(pick) : pick(), (scope) => {
    if (scope !== undefined) return scope;
    const fault = `The scope option yielded nothing on ${name}.`;
    if (!rules.hasModuleScope) {
      throw misuse(`${fault} Have it return the caller's id, or set scope: false.`);
    }
    warnOrRefuse(
      `${fault} Such calls share one namespace. Give it a scope of its own, or scope: false.`,
    );
    return undefined;
  });
}

/**
 * The module's scope may be written for requests only, and throw on anything else. A rejection is not
 * passed over: it may be a failed lookup, whose retry would land in another namespace and run again.
 */
function leniently<T>(pick: () => MaybeAsync<T>): MaybeAsync<T | undefined> {
  try {
    return pick();
  } catch (error) {
    if (error instanceof OpaqueValue) throw error;
    return undefined;
  }
}
