import { isPlainObject } from '../identity/fingerprint.js';
import { IdempotencyConfigError } from './config.error.js';
import type { Configuration } from './configuration.js';
import { refuseIdleOptions } from './idle-options.js';
import type { LookupOptions } from './options.js';
import { checkOptions } from './options.schema.js';
import { hooksOf, type Settings } from './settings.js';

type CallLevel = 'execute' | 'lookup' | 'resolve' | 'forget';

const MAX_REMEMBERED = 1000;

/** These differ from call to call, as a hook that is written inline does, so only their type is checked. */
const PER_CALL = new Set(['tenant', 'scope', 'fingerprint', 'recordIf', 'onReplay']);

/**
 * Checks a service call's options when the call is made. That costs many times more than the
 * call, and apps pass the same few sets again and again, so each set is checked once.
 */
export class CallSettings {
  private readonly remembered = new Map<string, Settings>();
  private readonly identities = new WeakMap<object, number>();
  private nextIdentity = 0;

  constructor(private readonly configuration: Configuration) {}

  resolve(level: CallLevel, options: LookupOptions): Settings {
    const signature = level + this.signatureOf(options, true);
    let settings = this.remembered.get(signature);
    if (!settings) {
      settings = this.check(level, options);
      if (this.remembered.size >= MAX_REMEMBERED) this.remembered.clear();
      this.remembered.set(signature, settings);
    }
    const { recordIf, onReplay } = hooksOf(options);
    return (recordIf ?? onReplay)
      ? { ...settings, recordIf, onReplay: onReplay ?? settings.onReplay }
      : settings;
  }

  private check(level: CallLevel, options: LookupOptions): Settings {
    checkOptions(level, options);
    const process = options.process ?? 'default';
    const layer = {
      ...options,
      process,
      tenant: undefined,
      scope: false,
      fingerprint: false,
    } as const;
    const { settings } = this.configuration.resolve('service', [layer]);
    // A lookup is often given the options of the call that it looks for.
    if (level !== 'execute') return settings;

    if (options.process === undefined) {
      const fix =
        "Two operations with no name would replay each other's results. Write one, such as process: 'refund'. " +
        "If this call has live keys, keep them with process: 'default'.";
      throw new IdempotencyConfigError('INVALID_OPTION', {
        option: 'process',
        value: undefined,
        fix,
      });
    }
    refuseIdleOptions(options, `a service call of ${process}`, [{ source: 'service', settings }]);
    return settings;
  }

  private signatureOf(value: unknown, isOutermost = false): string {
    if (typeof value === 'string') return JSON.stringify(value);
    if (typeof value === 'function') return `#${this.identityOf(value)}`;
    if (typeof value !== 'object' || value === null) return `${typeof value} ${String(value)}`;
    let signature = Array.isArray(value) ? '[' : '{';
    for (const [name, field] of Object.entries(value)) {
      if (isOutermost && PER_CALL.has(name)) {
        signature += `${name}:${typeof field},`;
        continue;
      }
      const isData =
        typeof field !== 'object' || field === null || Array.isArray(field) || isPlainObject(field);
      signature += `${name}:${isData ? this.signatureOf(field) : `#${this.identityOf(field as object)}`},`;
    }
    return `${signature}}`;
  }

  private identityOf(value: object): number {
    let identity = this.identities.get(value);
    if (identity === undefined) this.identities.set(value, (identity = this.nextIdentity++));
    return identity;
  }
}
