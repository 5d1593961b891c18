import type { Call } from '../engine/call.js';
import { fingerprintOf } from './fingerprint.js';
import { scopeText, storeKeyOf } from './keys.js';
import { misuse } from '../errors.js';
import { hasModuleScope, pickFingerprint, select, type Handler } from './selectors.js';

/** Reduces a message or a method call to a call. `whole` is what `fingerprint: true` compares. */
export function consumerCall(
  handler: Handler,
  key: string,
  inputs: readonly unknown[],
  whole: unknown,
): Call {
  const { settings, origin } = handler;
  const { fingerprint: picker } = settings;
  const scope = scopeOf(handler, inputs);
  const fingerprint =
    picker === false
      ? ''
      : fingerprintOf(
          [picker === true ? whole : pickFingerprint(handler, picker, inputs)],
          handler.doubts,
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
function scopeOf(handler: Handler, inputs: readonly unknown[]): string | undefined {
  const { settings, runtime, name, doubts } = handler;
  if (!settings.scope) return undefined;
  // The module's may be written for requests only.
  const isOptional = hasModuleScope(handler);
  let picked: unknown;
  try {
    picked = select(settings.scope, inputs);
  } catch (error) {
    if (!isOptional) throw error;
  }
  const scope = scopeText(picked, doubts);
  if (scope !== undefined) return scope;

  const fault = `The scope option yielded nothing on ${name}.`;
  if (!isOptional) throw misuse(fault);
  runtime.log.warnOnce(
    `${fault} Such calls share one namespace. Give it a scope of its own, or scope: false.`,
  );
  return undefined;
}
