import { randomUUID } from 'node:crypto';
import type { Driver } from './driver.js';

/** Shards that hold a tenth of the keys are missed about once in a million surveys. */
const PROBES = 128;
const DEADLINE = 3000;

/**
 * Reads one field of INFO, or nothing if that is forbidden. It is a script with a key because a
 * proxy passes that on to the key's shard, whereas twemproxy closes a connection that sends INFO.
 */
const READ_INFO = `
local info = redis.pcall('INFO', ARGV[1])
return type(info) == 'string' and string.match(info, ARGV[2] .. ':(%S+)') or ''`;

/** The id of a server that will not tell its own. */
export const UNKNOWN = '';

/** For each server's id, a key that is routed to it. */
export type Servers = ReadonlyMap<string, string>;

/** Finds the servers behind a client, by asking many keys where they would live. It writes nothing. */
export class Survey {
  constructor(
    private readonly driver: Driver,
    private readonly prefix: string,
  ) {}

  async servers(): Promise<Servers> {
    const probe = async (): Promise<[id: string, key: string]> => {
      const key = this.prefix + randomUUID();
      return [await this.read(key, 'server', 'run_id'), key];
    };
    // One goes ahead, so that the rest do not pile up in a client whose server is down.
    const first = await inTime(probe());
    if (first[0] === UNKNOWN) return new Map([first]);
    const rest = await inTime(Promise.all(Array.from({ length: PROBES - 1 }, probe)));
    return new Map([first, ...rest]);
  }

  /** The policies under which a server drops records, and `UNKNOWN` for one that will not tell. */
  async evictionPolicies(servers: Servers): Promise<string[]> {
    const policyAt = async (key: string): Promise<string[]> => {
      const reads = ['maxmemory', 'maxmemory_policy'].map((field) =>
        this.read(key, 'memory', field),
      );
      const [limit, policy = UNKNOWN] = await Promise.all(reads);
      return limit === '0' || policy === 'noeviction' ? [] : [policy];
    };
    const policies = await inTime(Promise.all(Array.from(servers.values(), policyAt)));
    return [...new Set(policies.flat())];
  }

  private read(key: string, section: string, field: string): Promise<string> {
    return this.driver.run('eval', READ_INFO, { keys: [key], args: [section, field] }).then(String);
  }
}

/** Unlike a store call's deadline, it does not keep the process alive: no caller is waiting. */
function inTime<T>(answer: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const expire = (): void =>
      reject(new Error(`Redis did not answer INFO within ${DEADLINE} ms.`));
    const timer = setTimeout(expire, DEADLINE).unref();
    void answer.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}
