import { callOption } from '../callbacks.js';
import type { Origin } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import type { CallContext, Selector } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import type { WarnOrRefuse } from '../strict.js';
import type { Doubts } from './fingerprint.js';
import { idText, keyText } from './keys.js';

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
  readonly warnOrRefuse: WarnOrRefuse;
}

/** Applies an option that is a selector, and gives a promise if that does. A path starts at the first input. */
export function select(
  { name, settings }: HandlerRules,
  option: 'key' | 'scope' | 'fingerprint',
  inputs: readonly unknown[],
): unknown {
  const selector = settings[option] as string | Selector;
  return callOption(option, name, () =>
    typeof selector === 'function' ? selector(...(inputs as never[])) : follow(selector, inputs[0]),
  );
}

function follow(path: string, start: unknown): unknown {
  return path.split('.').reduce((value, name, index, names) => {
    const fields = value as Record<string, unknown> | null | undefined;
    // Node puts header names in lower case, and people do not.
    const isHeader = names[index - 1] === 'headers' && fields?.[name] === undefined;
    return fields?.[isHeader ? name.toLowerCase() : name];
  }, start);
}

export function pickFingerprint(rules: HandlerRules, inputs: readonly unknown[]): unknown {
  return andThen(select(rules, 'fingerprint', inputs), (picked) => {
    if (picked !== undefined) return picked;
    rules.warnOrRefuse(
      `The fingerprint option of ${rules.name} yielded nothing, so calls that differ may share a result.`,
    );
    return undefined;
  });
}

export type TenantRules = Pick<HandlerRules, 'name' | 'settings' | 'doubts' | 'warnOrRefuse'>;

export function pickTenant(rules: TenantRules, context?: unknown): MaybeAsync<string | undefined> {
  const { tenant } = rules.settings;
  if (!tenant) return undefined;
  const picked = callOption('tenant', rules.name, () => tenant(context as CallContext | undefined));
  return andThen(picked, (id) => acceptTenant(rules, id));
}

export function acceptTenant(
  { name, doubts, warnOrRefuse }: TenantRules,
  id: unknown,
): string | undefined {
  const tenant = idText(id, doubts);
  if (tenant !== undefined) return tenant;
  if (id) {
    throw misuse(
      `The tenant option of ${name} gave no id, or an object with an empty field. Give the tenant's id, such as tenant.id.`,
    );
  }
  warnOrRefuse(
    `The tenant option yielded nothing on ${name}, and all calls with no tenant share their keys. ` +
      "Have it return the tenant's id. Set tenant: false only where a call belongs to no tenant.",
  );
  return undefined;
}

/** The checked key, or undefined if the call has none and may run without. */
export function acceptKey(rules: HandlerRules, key: unknown): string | undefined {
  const { settings, name, origin, doubts, warnOnce } = rules;
  if (key !== undefined && key !== null) return keyText(key, settings, doubts);

  const hasSelector = settings.key !== undefined;
  const isRequired = settings.required || (hasSelector && settings.strict);
  if (hasSelector) {
    const outcome = isRequired
      ? 'was refused'
      : 'ran unprotected. Set required: true to refuse such calls';
    warnOnce(`The key option of ${name} yielded nothing, so a call ${outcome}.`);
  }
  if (!isRequired) return undefined;
  const usesHeader = origin.source === 'http' && settings.header !== false;
  throw refuse.keyRequired(usesHeader ? ` in the ${settings.header} header` : '');
}
