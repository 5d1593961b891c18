import type { Origin } from '../engine/call.js';
import { refuse } from '../errors.js';
import type { Selector } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import type { Doubts } from './fingerprint.js';
import { keyText } from './keys.js';

/** What it takes to turn a handler's inputs into a key, a scope and a fingerprint. */
export interface HandlerRules {
  /** `Class.method`, for messages. */
  readonly name: string;
  readonly origin: Origin;
  readonly settings: Settings;
  /** The key header in lower case, unless headers are ignored. */
  readonly header: string | undefined;
  /** Its `scope` is the module's, and so was written for requests. */
  readonly hasModuleScope: boolean;
  readonly doubts: Doubts;
  readonly warnOnce: (message: string) => void;
}

/** Applies a `key`, `scope` or `fingerprint` option. A path starts at the first input. */
export function select(selector: string | Selector, inputs: readonly unknown[]): unknown {
  if (typeof selector === 'function') return selector(...(inputs as never[]));
  return selector.split('.').reduce((value, name, index, names) => {
    const fields = value as Record<string, unknown> | null | undefined;
    // Node puts header names in lower case, and people do not.
    const isHeader = names[index - 1] === 'headers' && fields?.[name] === undefined;
    return fields?.[isHeader ? name.toLowerCase() : name];
  }, inputs[0]);
}

export function pickFingerprint(
  { name, warnOnce }: HandlerRules,
  selector: string | Selector,
  inputs: readonly unknown[],
): unknown {
  const picked = select(selector, inputs);
  if (picked === undefined) {
    warnOnce(
      `The fingerprint option of ${name} yielded nothing, so calls that differ may share a result.`,
    );
  }
  return picked;
}

/** The checked key, or undefined if the call has none and may run without. */
export function acceptKey(rules: HandlerRules, key: unknown): string | undefined {
  const { settings, name, origin, doubts, warnOnce } = rules;
  if (key !== undefined && key !== null) return keyText(key, settings, doubts);

  if (settings.key !== undefined) {
    const outcome = settings.required
      ? 'was refused'
      : 'ran unprotected. Set required: true to refuse such calls';
    warnOnce(`The key option of ${name} yielded nothing, so a call ${outcome}.`);
  }
  if (!settings.required) return undefined;
  const usesHeader = origin.source === 'http' && settings.header !== false;
  throw refuse.keyRequired(usesHeader ? ` in the ${settings.header} header` : '');
}
