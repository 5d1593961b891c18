import type { Values } from '../codecs/values.js';
import type { Call, Origin } from '../engine/call.js';
import type { Engine } from '../engine/engine.js';
import type { StoreClient } from '../engine/store-client.js';
import type { EventHub } from '../events/event-hub.js';
import { buildKeylessCall } from '../follow-ups/keyless.js';
import type { HandlerRules } from '../identity/selectors.js';
import { IdempotencyConfigError } from '../options/config.error.js';
import { isCacheableByDefault } from '../options/option-table.js';
import type { ConfigSnapshot } from '../options/snapshot.js';
import type { Runtime } from '../runtime.js';
import type { HandlerStyle } from './outcome.js';
import { REFUSAL_STATUS, webhookStatuses, type RefusalStatuses } from './response/problem.js';

/** What a protected request needs to know of its route. */
export interface Route extends Pick<
  ConfigSnapshot,
  'replayHeader' | 'documentationUrl' | 'lease' | 'maxResponseSize'
> {
  readonly name: string;
  readonly warnOnce: (message: string) => void;
  readonly engine: Engine;
  readonly values: Values;
  readonly storeClient: StoreClient;
  readonly hub: EventHub;
  readonly webhook: HandlerRules['webhook'];
  readonly refusalStatuses: RefusalStatuses;
  readonly style: HandlerStyle;
  buildKeylessCall(context: unknown, origin: Origin): Promise<Call | undefined>;
  readonly transactional: boolean | undefined;
  readonly type: HandlerRules['settings']['type'];
  readonly onReplay: HandlerRules['settings']['onReplay'];
  /** The `cacheable` option. It never throws. */
  readonly cacheable: (status: number) => boolean;
}

export function buildRoute(
  rules: HandlerRules & { snapshot: ConfigSnapshot },
  style: HandlerStyle,
  runtime: Pick<Runtime, 'engine' | 'values' | 'storeClient' | 'hub' | 'log'>,
): Route {
  const { name, settings, snapshot, webhook } = rules;
  if (settings.transactional && style === 'manualResponse') {
    const fix =
      'It sends its own response, which would reach the client before the commit. In Nest, return the result, with ' +
      '@Res({ passthrough: true }) if need be. Elsewhere, call execute() with transactional: true. Or set transactional: false here.';
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'transactional',
      value: true,
      handler: name,
      fix,
    });
  }
  const { engine, values, storeClient, hub, log } = runtime;
  const { replayHeader, documentationUrl, lease, maxResponseSize } = snapshot;
  const cacheable = (status: number): boolean => {
    try {
      return settings.cacheable(status);
    } catch (error) {
      log.error(
        'cacheable',
        `cacheable threw on ${name}, so the default rule decided whether to record the response: ${String(error)}`,
      );
      return isCacheableByDefault(status);
    }
  };
  return {
    name,
    warnOnce: log.warnOnce,
    engine,
    values,
    storeClient,
    hub,
    webhook,
    refusalStatuses: webhook ? webhookStatuses(webhook) : REFUSAL_STATUS,
    style,
    buildKeylessCall: (context, origin) => buildKeylessCall(rules, context, origin),
    transactional: settings.transactional,
    type: settings.type,
    onReplay: settings.onReplay,
    cacheable,
    replayHeader,
    documentationUrl,
    lease,
    maxResponseSize,
  };
}
