import type { Call } from '../engine/call.js';
import { fingerprintOf, OpaqueValue } from './fingerprint.js';
import { scopeText, storeKeyOf } from './keys.js';
import { misuse } from '../errors.js';
import { pickFingerprint, select, type HandlerRules } from './selectors.js';

/** Reduces a message or a method call to a call. `whole` is what `fingerprint: true` compares. */
export function consumerCall(
  rules: HandlerRules,
  key: string,
  inputs: readonly unknown[],
  whole: unknown,
): Call {
  const { settings, origin } = rules;
  const { fingerprint: picker } = settings;
  const scope = scopeOf(rules, inputs);
  const fingerprint =
    picker === false
      ? ''
      : fingerprintOf(
          [picker === true ? whole : pickFingerprint(rules, picker, inputs)],
          rules.doubts,
        );
  return {
    key,
    storeKey: storeKeyOf(scope, origin.process, key),
    fingerprint,
    policy: settings,
    origin,
  };
}

/** A consumer has no credentials to fall back on, so a scope of its own must resolve. */
function scopeOf(rules: HandlerRules, inputs: readonly unknown[]): string | undefined {
  const { settings, name, doubts, warnOnce } = rules;
  if (!settings.scope) return undefined;
  // The module's may be written for requests only.
  const isOptional = rules.hasModuleScope;
  try {
    const scope = scopeText(select(settings.scope, inputs), doubts);
    if (scope !== undefined) return scope;
  } catch (error) {
    if (!isOptional || error instanceof OpaqueValue) throw error;
  }

  const fault = `The scope option yielded nothing on ${name}.`;
  if (!isOptional) throw misuse(fault);
  warnOnce(`${fault} Such calls share one namespace. Give it a scope of its own, or scope: false.`);
  return undefined;
}
