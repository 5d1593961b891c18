// Checked against typeorm-transactional 0.5.
import Module from 'node:module';
import type { AmbientConnection, AmbientLibrary } from './connection.js';
import { watchOpener } from './watch.js';

/** The property in which the library keeps a DataSource's name. */
const NAME = '@transactional/data-source';
const ENTRY_FILE = /[\\/]typeorm-transactional[\\/]dist[\\/]index\.js$/;

interface DataSource {
  readonly [NAME]: string;
  createEntityManager(): { getRepository(entity: string): { manager: { queryRunner?: object } } };
}

interface Registry {
  getDataSourceByName: (name: string) => DataSource | undefined;
}

interface Exports extends Registry {
  runInTransaction(work: () => unknown, options: { connectionName: string }): Promise<unknown>;
}

/** The library's state belongs to the process, and so does ours. */
let loaded: Exports | undefined;
const names = new Set(['default']);

export const typeOrmTransactional: AmbientLibrary = {
  adopt: (provider) =>
    Object.hasOwn(provider, NAME) ? connect(provider as DataSource) : undefined,
  registered: () => [...names].flatMap((name) => loaded?.getDataSourceByName(name) ?? []),
};

/**
 * Says whether the app has loaded the library. It looks among Node's modules and loads nothing, so a
 * bundler has nothing to resolve. In a bundle it finds nothing, and only providers show the library.
 */
export function findTypeOrmTransactional(): boolean {
  if (loaded) return true;
  const { cache } = Module.createRequire(process.execPath);
  const entry = Object.keys(cache).find((file) => ENTRY_FILE.test(file));
  if (entry === undefined) return false;
  loaded = cache[entry]?.exports as Exports;

  // Each transaction starts with this look-up, so it shows a DataSource that is added later or has a name.
  const registry = cache[entry.replace(/([\\/])index\.js$/, '$1common$1index.js')]?.exports as
    Registry | undefined;
  if (!registry) return true;
  const { getDataSourceByName } = registry;
  registry.getDataSourceByName = (name): DataSource | undefined => {
    const dataSource = getDataSourceByName(name);
    if (dataSource) {
      names.add(name);
      watch(dataSource);
    }
    return dataSource;
  };
  return true;
}

function watch(dataSource: DataSource): void {
  watchOpener(dataSource, 'transaction', { opened: (manager) => manager });
}

function connect(dataSource: DataSource): AmbientConnection {
  watch(dataSource);
  const current = (): unknown => {
    // Not `dataSource.manager`, which stays outside the transaction under `patch: false`.
    const { manager } = dataSource.createEntityManager().getRepository('');
    return manager.queryRunner && manager;
  };
  const library = loaded;
  const connectionName = dataSource[NAME];
  return {
    current,
    run: library && ((work) => library.runInTransaction(() => work(current()), { connectionName })),
  };
}
