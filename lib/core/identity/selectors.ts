import type { Selector } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import type { ConfigSnapshot } from '../options/snapshot.js';
import type { Origin } from '../engine/call.js';
import { refuse } from '../errors.js';
import type { Doubts } from './fingerprint.js';
import { keyText, withoutRepeats } from './keys.js';
import type { Runtime } from '../runtime.js';
import type { Member } from '../../nest/discovery/declarations.js';

/** A protected method of one app, with everything about it that is known at boot. */
export interface Handler {
  readonly runtime: Runtime;
  readonly member: Member;
  /** `Class.method` */
  readonly name: string;
  readonly origin: Origin;
  readonly settings: Settings;
  readonly snapshot: ConfigSnapshot;
  readonly doubts: Doubts;
  /** The key header in lower case, unless headers are ignored. */
  readonly header: string | undefined;
  /** How a route uses `@Res()`, if it does. For one that `owns` the response, Nest sends nothing. */
  readonly response?: 'owns' | 'passthrough';
  /** Its controller or its Fastify constraints have a `host`. */
  readonly isHostBound: boolean;
  /** A message handler whose result goes nowhere. */
  readonly isEvent: boolean;
  /** A `@GrpcStreamCall()` handler, which answers through its call and not by returning. */
  readonly isStreamCall: boolean;
}

/** Applies a `key`, `scope` or `fingerprint` option. A path starts at the first input. */
export function select(selector: string | Selector, inputs: readonly unknown[]): unknown {
  if (typeof selector === 'function') return selector(...(inputs as never[]));
  return selector.split('.').reduce((value, name, index, names) => {
    const fields = value as Record<string, unknown> | null | undefined;
    if (names[index - 1] !== 'headers') return fields?.[name];
    // Node puts header names in lower case, and people do not.
    const header = fields?.[name] ?? fields?.[name.toLowerCase()];
    return typeof header === 'string' ? withoutRepeats(header) : header;
  }, inputs[0]);
}

export function pickFingerprint(
  { name, runtime }: Handler,
  selector: string | Selector,
  inputs: readonly unknown[],
): unknown {
  const picked = select(selector, inputs);
  if (picked === undefined) {
    runtime.log.warnOnce(
      `The fingerprint option of ${name} yielded nothing, so calls that differ may share a result.`,
    );
  }
  return picked;
}

/** Whether its keys are stored under `Class.method`. A header's key has no process. */
export function hasDefaultProcess({ origin, settings }: Handler): boolean {
  return settings.process === undefined && (origin.source !== 'http' || settings.key !== undefined);
}

export function hasModuleScope({ settings, runtime }: Handler): boolean {
  return settings.scope === runtime.configuration.options.scope;
}

/** The checked key, or undefined if the call has none and may run without. */
export function acceptKey(handler: Handler, key: unknown): string | undefined {
  const { settings, name, runtime, origin } = handler;
  if (key !== undefined && key !== null) return keyText(key, settings, handler.doubts);

  if (settings.key !== undefined) {
    const outcome = settings.required
      ? 'was refused'
      : 'ran unprotected. Set required: true to refuse such calls';
    runtime.log.warnOnce(`The key option of ${name} yielded nothing, so a call ${outcome}.`);
  }
  if (!settings.required) return undefined;
  const usesHeader = origin.source === 'http' && settings.header !== false;
  throw refuse.keyRequired(usesHeader ? ` in the ${settings.header} header` : '');
}
