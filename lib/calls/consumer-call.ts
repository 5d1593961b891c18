import type { Call } from '../engine/call.js';
import { fingerprintOf } from '../engine/fingerprint.js';
import { scopeText, storeKeyOf } from '../engine/keys.js';
import { misuse } from '../engine/errors.js';
import { select, type Handler } from '../handlers/handler.js';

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
    picker === false ? '' : fingerprintOf(picker === true ? whole : select(picker, inputs));
  return {
    key,
    storeKey: storeKeyOf(scope, origin.process, key),
    fingerprint,
    policy: settings,
    origin,
  };
}

function scopeOf(
  { settings, runtime, name }: Handler,
  inputs: readonly unknown[],
): string | undefined {
  if (!settings.scope) return undefined;
  const scope = scopeText(select(settings.scope, inputs));
  if (scope !== undefined) return scope;

  // A consumer has no credentials to fall back on. The module's scope may be meant for requests only.
  const fault = `The scope option yielded nothing on ${name}.`;
  if (settings.scope !== runtime.configuration.options.scope) throw misuse(fault);
  runtime.log.warnOnce(
    `${fault} Such calls share one namespace. Give it a scope of its own, or scope: false.`,
  );
  return undefined;
}
