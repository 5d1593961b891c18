import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../support/servers/process.js';
import type { Proxy } from '../../support/servers/proxy.js';
import type { Injector } from '../rig.js';
import type { Database } from './database.js';

/** How many messages a fault loses. */
const LOSSES = 5;
const OUTAGE = 500;

/** Faults between the apps and the database. `app` carries the ORM's pools, and `store` the stores'. */
export function networkFaults(
  app: Proxy,
  store: Proxy,
  database: Database,
): Record<string, Injector> {
  const isCommit = (request: Buffer) => database.isCommit(request);
  let replies = 0;

  return {
    "app's connections cut": () => until('a connection to cut', () => app.cut()),
    "store's connections cut": () => until('a connection to cut', () => store.cut()),
    // Not several in a row, so that they fall on different kinds of statement.
    'store replies lost': () => lose(store, 'dropsReply', () => ++replies % 7 === 0),
    'COMMITs lost': () => lose(app, 'dropsRequest', isCommit),
    'COMMIT replies lost': () => lose(app, 'dropsReply', isCommit),
    // The app does not know whether it committed, and for a moment cannot ask.
    'COMMIT replies lost, store unreachable': async () => {
      await lose(
        app,
        'dropsReply',
        (request) => {
          if (!isCommit(request)) return false;
          store.dropsRequest = () => true;
          return true;
        },
        1,
      );
      await sleep(OUTAGE);
      store.dropsRequest = () => false;
    },
  };
}

/** Waits for its losses, so that a fault which hit nothing fails the campaign. */
async function lose(
  proxy: Proxy,
  hook: 'dropsRequest' | 'dropsReply',
  matches: (request: Buffer) => boolean,
  count = LOSSES,
): Promise<void> {
  let lost = 0;
  proxy[hook] = (request) => lost < count && matches(request) && ++lost > 0;
  await until('messages to lose', () => lost === count);
}
