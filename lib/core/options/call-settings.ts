import { isPlainObject } from '../identity/fingerprint.js';
import type { Configuration } from './configuration.js';
import { idleOptionWarnings } from './idle-options.js';
import type { LookupOptions } from './options.js';
import { checkOptions } from './options.schema.js';
import type { Settings } from './settings.js';

const MAX_REMEMBERED = 1000;

/**
 * Checks a service call's options when the call is made. That costs many times more than the
 * call, and apps pass the same few sets again and again, so each set is checked once.
 */
export class CallSettings {
  private readonly remembered = new Map<string, Settings>();
  private readonly identities = new WeakMap<object, number>();
  private nextIdentity = 0;

  constructor(
    private readonly configuration: Configuration,
    private readonly warn: (message: string) => void,
  ) {}

  resolve(level: 'execute' | 'lookup', options: LookupOptions): Settings {
    const signature = level + this.signatureOf(options, true);
    let settings = this.remembered.get(signature);
    if (!settings) {
      checkOptions(level, options);
      const layer = {
        ...options,
        process: options.process ?? 'default',
        scope: false,
        fingerprint: false,
      } as const;
      settings = this.configuration.resolve('service', [layer]).settings;
      // A lookup is often given the options of the call that it looks for.
      if (level === 'execute') {
        const place = `a service call of ${layer.process}`;
        idleOptionWarnings(options, place, [{ source: 'service', settings }]).forEach(this.warn);
      }
      if (this.remembered.size >= MAX_REMEMBERED) this.remembered.clear();
      this.remembered.set(signature, settings);
    }
    return settings;
  }

  private signatureOf(value: unknown, isOutermost = false): string {
    if (typeof value === 'string') return JSON.stringify(value);
    if (typeof value === 'function') return `#${this.identityOf(value)}`;
    if (typeof value !== 'object' || value === null) return `${typeof value} ${String(value)}`;
    let signature = Array.isArray(value) ? '[' : '{';
    for (const [name, field] of Object.entries(value)) {
      // These two are the call's data rather than its policy.
      if (isOutermost && (name === 'scope' || name === 'fingerprint')) continue;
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
