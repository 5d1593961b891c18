import { IdempotencyConfigError } from '../options/config.error.js';
import { checkOptions, refuseIdleOptions, type Settings } from '../options/settings.js';
import type { IdempotentOptions } from '../options/options.js';
import type { Runtime } from '../runtime.js';
import { plainRoute, type Protect } from './plain-route.js';
import { keepJsonBodies } from './request/fingerprint.js';
import { routeOf } from './route.js';

export interface Mount {
  readonly protect: Protect;
  readonly settings: Settings;
}

/** Checks the options of `middleware()` or `fastify()`, and lists it among the protected handlers. */
export function mount(runtime: Runtime, name: string, options: IdempotentOptions): Mount {
  checkOptions('handler', options, name);
  const rules = runtime.rulesFor({ name, hasWaitingSender: true }, { source: 'http' }, [options]);
  const { settings, snapshot: config, origin } = rules;
  if (settings.header === false && settings.key === undefined) {
    const fix = "With header: false, write where the key is, such as key: 'body.id'.";
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'key',
      value: undefined,
      handler: name,
      fix,
    });
  }
  if (settings.enabled) refuseIdleOptions(options, name, [{ source: 'http', settings }]);
  keepJsonBodies(runtime);
  // A node:http server may ask for its middleware anew on each request.
  if (!runtime.handlers.some((other) => String(other.config) === String(config))) {
    runtime.handlers.push({ name, ...origin, config });
  }
  return { protect: plainRoute(rules, routeOf(rules, 'owns', runtime)), settings };
}
