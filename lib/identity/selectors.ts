import { callOption } from '../callbacks.js';
import type { Call, Origin } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import { QuietLog } from '../events/quiet-log.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import type { CallContext, IdempotentOptions, Selector } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import type { Webhook } from '../options/webhook.js';
import { isPlainObject } from './fingerprint.js';
import { isMissingKey, readId, readKey, type Id, type Key } from './keys.js';
import { storeKeyOf, type Owner } from './store-key.js';

/** What it takes to turn a handler's inputs into a key, a scope and a fingerprint. */
export interface HandlerRules {
  /** `Class.method`, for messages. */
  readonly name: string;
  readonly origin: Origin;
  readonly settings: Settings;
  /** The options as the app wrote them, with no default filled in. */
  readonly given: IdempotentOptions;
  /** The key header in lower case, unless headers are ignored. */
  readonly header: string | undefined;
  /** The default `process` that its stored keys may have, if that is another. */
  readonly formerProcess?: string;
  /** Its `scope` is the module's, and so was written for requests. */
  readonly hasModuleScope: boolean;
  readonly webhook?: Webhook;
  readonly log: Pick<QuietLog, 'warnOnce' | 'error'>;
}

/** Applies an option that is a selector, and gives a promise if that does. */
export function select(
  { name, settings }: HandlerRules,
  option: 'key' | 'scope' | 'fingerprint',
  inputs: readonly unknown[],
  pathStart = inputs[0],
): unknown {
  const selector = settings[option] as string | Selector;
  return callOption(option, name, () =>
    typeof selector === 'function' ? selector(...(inputs as never[])) : follow(selector, pathStart),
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

/** `hasContent` is false if the call has nothing in which two of them could differ. */
export function pickFingerprint(
  rules: HandlerRules,
  inputs: readonly unknown[],
  hasContent = true,
): unknown {
  return andThen(select(rules, 'fingerprint', inputs), (picked) => {
    if (!hasContent || !isNothing(picked)) return picked;
    throw unusableKey(
      rules,
      'the call lacks the data that its retries are compared by',
      `The fingerprint option of ${rules.name} yielded nothing, so a call cannot be told from another. Check its spelling.`,
    );
  });
}

/** `undefined`, or an object or a list that holds nothing else. */
export function isNothing(picked: unknown): boolean {
  const members = Array.isArray(picked) || isPlainObject(picked) ? Object.values(picked) : [];
  return (
    picked === undefined || (members.length > 0 && members.every((each) => each === undefined))
  );
}

export type CallerRules = Pick<HandlerRules, 'name' | 'origin' | 'settings' | 'log'>;

/** A remote caller gets a 4xx with the `reason`, and the log has the `advice`. A direct caller gets the advice. */
export function unusableKey({ origin, log }: CallerRules, reason: string, advice: string): Error {
  if (origin.source === 'method' || origin.source === 'service') return misuse(advice);
  log.warnOnce(advice);
  return refuse.keyInvalid(`cannot be used, since ${reason}`);
}

/** All that `strict` does. */
export function refuseIfStrict(rules: CallerRules, option: 'scope' | 'tenant'): void {
  if (!rules.settings.strict || !rules.settings.enabled) return;
  throw unusableKey(
    rules,
    `the caller's ${option === 'scope' ? 'identity' : 'tenant'} is not known`,
    `A caller of ${rules.name} has no ${option}, which strict refuses. Set ${option} to what gives its id, or to false.`,
  );
}

export function pickTenant(rules: CallerRules, context?: unknown): MaybeAsync<Id | undefined> {
  const { tenant } = rules.settings;
  if (!tenant) return undefined;
  const picked = callOption('tenant', rules.name, () => tenant(context as CallContext | undefined));
  return andThen(picked, (id) => acceptTenant(rules, id));
}

export function acceptTenant(rules: CallerRules, id: unknown): Id | undefined {
  const { name, log } = rules;
  const tenant = readId(id);
  if (tenant) return tenant;
  if (id) {
    throw misuse(
      `The tenant option of ${name} gave no id, or an object with an empty field. Give the tenant's id, such as tenant.id.`,
    );
  }
  refuseIfStrict(rules, 'tenant');
  log.warnOnce(
    `The tenant option yielded nothing on ${name}, and all calls with no tenant share their keys. ` +
      "Have it return the tenant's id. Set tenant: false only where a call belongs to no tenant.",
  );
  return undefined;
}

/** Whether the app has left it to the library to tell tenants apart. */
export function looksForTenant({ settings }: HandlerRules, tenant: Id | undefined): boolean {
  return !tenant && settings.tenant !== false;
}

/** The checked key, or undefined if the call has none and may run without. */
export function acceptKey(rules: HandlerRules, key: unknown, isEvent = false): Key | undefined {
  const { settings, name, origin, log } = rules;
  const isAbsent = key === undefined || key === null;
  // A client that sends "undefined" believes that it is protected, unless the app has said that keys are optional.
  const hasNone = isAbsent || (rules.given.required === false && isMissingKey(key));
  if (!hasNone) return readKey(key, settings, isEvent);
  if (!settings.required) return undefined;
  if (settings.key !== undefined && !isEvent) {
    log.warnOnce(
      `The key option of ${name} yielded nothing, so a call was refused. Set required: false if a call may have no key.`,
    );
  }
  const usesHeader = origin.source === 'http' && settings.header !== false;
  throw refuse.keyRequired(usesHeader ? ` in the ${settings.header} header` : '');
}

/** Where the call is stored, and where an earlier release would have stored it. */
export function storeKeysOf(
  { origin, formerProcess }: HandlerRules,
  owner: Owner,
  key: Key,
): Pick<Call, 'storeKey' | 'formerKeys'> {
  return {
    storeKey: storeKeyOf(owner, origin.process, key.text),
    formerKeys: formerProcess ? [storeKeyOf(owner, formerProcess, key.text)] : undefined,
  };
}
