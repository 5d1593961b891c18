import { newToken, type StoreWarning } from '../engine/store.js';
import { IdempotencyConfigError } from '../options/config.error.js';

/** What a database holds under a key. */
export interface VersionedValue<Version = unknown> {
  /** The text that was written. */
  readonly value: string;
  /**
   * Anything but `undefined`. It must never come back for another value of this key, even after the
   * key was removed or has expired. A random id will do, and so will the value itself. A counter
   * that starts again for a new row will not: a delayed write could then make the work run twice.
   */
  readonly version: Version;
}

/** One row of a database's listing. */
export interface ListedValue {
  readonly key: string;
  /** The text that was written. */
  readonly value: string;
}

/** A database with conditional writes. A failure must reject: one that looks like a miss would run the work again. */
export interface CompareAndSetBackend<Version = unknown> {
  /** The latest write, never a replica's older copy. Undefined if there is none. */
  read(
    key: string,
  ):
    | PromiseLike<VersionedValue<Version> | undefined | null>
    | VersionedValue<Version>
    | undefined
    | null;
  /**
   * Writes only if the stored version is `version`, where `undefined` means that the key must be
   * absent, and says whether it did. The value may be dropped after `ttl` milliseconds.
   */
  write(
    key: string,
    value: string,
    version: Version | undefined,
    ttl: number,
  ): PromiseLike<boolean> | boolean;
  /** Removes only if the stored version is `version`, and says whether it did. */
  remove(key: string, version: Version): PromiseLike<boolean> | boolean;
  /**
   * The rows whose keys start with `prefix`, in any order, a few hundred to a page. The store leaves
   * out any that have expired or have another prefix. Without this, it cannot list keys.
   */
  list?(prefix: string): AsyncIterable<readonly ListedValue[]>;
}

/** `backend`, made to reject where its answer is not clear. To guess could run the work twice. */
export function strictBackend<Version>(
  backend: CompareAndSetBackend<Version>,
): CompareAndSetBackend<Version> {
  const { read, write, remove, list = read } = Object(backend) as Record<string, unknown>;
  if (![read, write, remove, list].every((method) => typeof method === 'function')) {
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'compareAndSetStore',
      value: backend,
      fix: 'Write an object with the functions read, write and remove, and optionally list.',
    });
  }
  return {
    async read(key) {
      const found = await backend.read(key);
      if (found === undefined || found === null || found.version !== undefined) return found;
      throw wrongAnswer('read', '{ value, version }, or to undefined if the key is absent');
    },
    write: async (...given) => requireBoolean('write', await backend.write(...given)),
    remove: async (...given) => requireBoolean('remove', await backend.remove(...given)),
    list: backend.list?.bind(backend),
  };
}

function requireBoolean(method: string, answer: unknown): boolean {
  if (typeof answer === 'boolean') return answer;
  throw wrongAnswer(method, 'true if it acted, and to false if its condition failed');
}

function wrongAnswer(method: string, expected: string): Error {
  return new Error(`The ${method}() given to compareAndSetStore() must resolve to ${expected}.`);
}

const PROBE_TTL = 60_000;
const CHECK_ATOMICALLY = 'Have the database check the version in the same atomic operation';

/** Tries the conditions on a key of its own, since a wrong one shows only in a race, as a second run. */
export async function checkConditions<Version>(
  backend: CompareAndSetBackend<Version>,
): Promise<StoreWarning[]> {
  const key = `check:${newToken()}`;
  try {
    const fault = await findFault(backend, key);
    if (!fault) return [];
    return [
      { message: `Work can run twice on this compareAndSetStore(): ${fault}.`, mayRunTwice: true },
    ];
  } finally {
    const left = await backend.read(key);
    if (left) await backend.remove(key, left.version);
  }
}

/** A step that should act and says that it did not proves nothing, since its reply may have been lost. */
async function findFault<Version>(
  backend: CompareAndSetBackend<Version>,
  key: string,
): Promise<string | undefined> {
  const write = async (version?: Version): Promise<boolean> =>
    backend.write(key, JSON.stringify({ check: newToken() }), version, PROBE_TTL);

  if (!(await write())) return undefined;
  const first = await backend.read(key);
  if (!first) {
    return 'read() did not find a value that had just been written. Read from the primary';
  }
  if (await write()) {
    return `write() replaced a value, though the key had to be absent. ${CHECK_ATOMICALLY}`;
  }

  if (!(await write(first.version))) return undefined;
  if (await write(first.version)) return `write() acted on an old version. ${CHECK_ATOMICALLY}`;
  if (await backend.remove(key, first.version)) {
    return `remove() acted on an old version. ${CHECK_ATOMICALLY}`;
  }

  const second = await backend.read(key);
  if (!second || !(await backend.remove(key, second.version)) || !(await write())) return undefined;
  return (await write(first.version))
    ? 'a version came back after remove(). Use a random version, or the value itself'
    : undefined;
}
