// Checked against @nestjs-cls/transactional 3.3.
import type { AmbientLibrary } from './connection.js';
import { watchOpener } from './watch.js';

interface TransactionHost {
  readonly tx: unknown;
  /** What the database's adapter has given the host. */
  readonly _options?: object;
  isTransactionActive(): boolean;
  withTransaction(work: () => Promise<unknown>): Promise<unknown>;
}

export const nestjsCls: AmbientLibrary = {
  adopt(provider) {
    if (!isHost(provider)) return undefined;
    const current = (): unknown => (provider.isTransactionActive() ? provider.tx : undefined);
    // The host calls these only to open something, so its rules of propagation need no copy here.
    const adapter = provider._options ?? {};
    watchOpener(adapter, 'wrapWithTransaction', { opened: current });
    watchOpener(adapter, 'wrapWithNestedTransaction', { opened: current, outer: current });
    return { current, run: (work) => provider.withTransaction(() => work(provider.tx)) };
  },
};

/** By its class's methods, so that neither a minifier nor a test's mock of it misleads. */
function isHost(provider: object): provider is TransactionHost {
  const prototype = Object.getPrototypeOf(provider) as Partial<TransactionHost> | null;
  return (
    typeof prototype?.withTransaction === 'function' &&
    typeof prototype.isTransactionActive === 'function' &&
    Object.hasOwn(provider, 'cls')
  );
}
