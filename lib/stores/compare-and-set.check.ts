import { newToken, type StoreWarning } from '../engine/store.js';
import type { CompareAndSetBackend } from './compare-and-set.backend.js';

const PROBE_TTL = 60_000;

/** Tries the conditions on a key of its own, since a wrong one shows only in a race, as a second run. */
export async function warningsOf<Version>(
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
  if (!first) return 'read() did not find a value that had just been written';
  if (await write()) return 'write() replaced a value, though the key had to be absent';

  if (!(await write(first.version))) return undefined;
  if (await write(first.version)) return 'write() acted on an old version';
  if (await backend.remove(key, first.version)) return 'remove() acted on an old version';

  const second = await backend.read(key);
  if (!second || !(await backend.remove(key, second.version)) || !(await write())) return undefined;
  return (await write(first.version))
    ? 'a version came back after remove(). Use a random version, or the value itself'
    : undefined;
}
