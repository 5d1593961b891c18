// Calls the app's `key`, `tenant`, `scope` and `fingerprint` options, and decides what to do when they return nothing.
import { callOption } from '../callbacks.js';
import type { Origin } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import type { QuietLog } from '../events/quiet-log.js';
import type { CallContext, IdempotentOptions, Selector } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import type { Webhook } from '../options/webhook.js';
import type { Part } from './build-call.js';
import { isPlainObject } from './fingerprint.js';
import { isMissingKey, readId, readKey, type Id, type Key } from './keys.js';

/** What it takes to turn a handler's inputs into a call. */
export interface HandlerRules {
  /** `Class.method`, for messages. */
  readonly name: string;
  readonly origin: Origin;
  readonly settings: Settings;
  /** The options as the app wrote them, with no default filled in. */
  readonly given: IdempotentOptions;
  /** The key header in lower case, unless headers are ignored. */
  readonly header: string | undefined;
  /** Another default `process`, under which its keys may already be stored. */
  readonly formerProcess?: string;
  /** Its `scope` is the module's, and so was written for requests. */
  readonly hasModuleScope: boolean;
  readonly webhook?: Webhook;
  readonly log: Pick<QuietLog, 'warnOnce' | 'error'>;
  /** Whether its work may use follow-ups, for which a call with no key needs one. */
  needsRandomKey(): boolean;
}

/** The rules that a service call has too, although it has no handler. */
export type CallRules = Pick<HandlerRules, 'name' | 'origin' | 'settings' | 'log'>;

/** Calls a selector with the inputs, or follows it from `pathStart` if it is a path. An async one gives a promise. */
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

/**
 * The checked key, or undefined if the call has none and may run without. Nobody could send an event
 * again with a shorter key, so one that is too long is hashed, and not refused.
 */
export function acceptKey(rules: HandlerRules, key: unknown, isEvent = false): Key | undefined {
  const { settings, name, origin, log } = rules;
  const isAbsent = key === undefined || key === null;
  // A client that sends "undefined" believes that it is protected, so it is refused unless the app has made keys optional.
  const hasNone = isAbsent || (rules.given.required === false && isMissingKey(key));
  if (!hasNone) return readKey(key, settings, isEvent);
  if (!settings.required) return undefined;
  if (settings.key !== undefined && !isEvent) {
    log.warnOnce(
      `The key option of ${name} returned nothing, so a call was refused. Check its path or function. Set required: false if a call may have no key.`,
    );
  }
  const usesHeader = origin.source === 'http' && settings.header !== false;
  throw refuse.keyRequired(usesHeader ? ` in the ${settings.header} header` : '');
}

/** The tenant that the `tenant` option gives, if that is set. */
export function tenantPart(rules: CallRules, context?: unknown): Part<Id | undefined> {
  const { tenant } = rules.settings;
  if (!tenant) return { read: () => undefined };
  return {
    select: () =>
      callOption('tenant', rules.name, () => tenant(context as CallContext | undefined)),
    read: (id) => acceptTenant(rules, id),
  };
}

export function acceptTenant(rules: CallRules, id: unknown): Id | undefined {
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
    `The tenant option returned nothing for a call of ${name}, and all calls with no tenant share their keys. ` +
      "Have it return the tenant's id, or pass that as tenant to a service call or a lookup. " +
      'Set tenant: false only where a call belongs to no tenant.',
  );
  return undefined;
}

/** Whether the app has left it to the library to tell tenants apart, by the ids that it finds in the call. */
export function detectsTenant({ settings }: HandlerRules, tenant: Id | undefined): boolean {
  return !tenant && settings.tenant !== false;
}

/** Under `strict`, refuses a caller who has no scope or no tenant. */
export function refuseIfStrict(rules: CallRules, option: 'scope' | 'tenant'): void {
  if (!rules.settings.strict || !rules.settings.enabled) return;
  refuseCall(
    rules,
    `the caller's ${option === 'scope' ? 'identity' : 'tenant'} is not known`,
    `A caller of ${rules.name} has no ${option}, so strict: true refused it. Set ${option} to what gives its id, or to false on a handler whose callers need none.`,
  );
}

/** Refuses a call whose `fingerprint` selector has found nothing, since any other call would pass for its retry. */
export function refuseIfNothing(rules: CallRules, selected: unknown): void {
  if (!isNothing(selected)) return;
  refuseCall(
    rules,
    'the call lacks the data that its retries are compared by',
    `The fingerprint option of ${rules.name} returned nothing, so a call was refused: any other could pass for its retry. ` +
      'Check its spelling, or give null if there is nothing to compare.',
  );
}

/** `undefined`, or an object or a list that holds nothing else. */
export function isNothing(value: unknown): boolean {
  const members = Array.isArray(value) || isPlainObject(value) ? Object.values(value) : [];
  return value === undefined || (members.length > 0 && members.every((each) => each === undefined));
}

/** A remote caller gets a 4xx with the `reason`, and the log gets the `advice`. A direct caller gets the advice. */
function refuseCall({ origin, log }: CallRules, reason: string, advice: string): never {
  if (origin.source === 'method' || origin.source === 'service') throw misuse(advice);
  log.warnOnce(advice);
  throw refuse.keyInvalid(`cannot be used, since ${reason}`);
}
