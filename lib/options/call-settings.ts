import type { Configuration } from './configuration.js';
import type { Settings } from './settings.js';

/** Deprecated: call `Configuration.resolveCall`. */
export class CallSettings {
  constructor(private readonly configuration: Configuration) {}

  resolve(...call: Parameters<Configuration['resolveCall']>): Settings {
    return this.configuration.resolveCall(...call);
  }
}
