import type { Redis } from 'ioredis';
import type { Idempotency } from 'nestjs-idempotency/core';

interface OldKey {
  key: string;
  tenant: string | false;
  scope: string | false;
  /** Missing if the request had not finished. */
  response?: { status: number; body: unknown };
}

/** Imports the keys of one route. Each keeps the time that it had left, and a second run changes nothing. */
export async function importKeys(
  redis: Redis,
  idempotency: Pick<Idempotency, 'resolve'>,
  prefix: string,
  route: string,
  parse: (name: string, text: string) => OldKey,
) {
  const report = { imported: 0, unfinished: [] as string[] };
  for await (const names of redis.scanStream({ match: `${prefix}*`, count: 500 })) {
    for (const name of names as string[]) {
      const [text, timeLeft] = await Promise.all([redis.get(name), redis.pttl(name)]);
      if (text === null || timeLeft === -2) continue; // it has just expired

      const { key, tenant, scope, response } = parse(name.slice(prefix.length), text);
      if (!response || response.status >= 500) {
        report.unfinished.push(name);
        continue;
      }
      const ttl = timeLeft === -1 ? '24h' : `${timeLeft + 1}ms`; // -1: it never expires
      // #region resolve
      const lookup = { from: 'header', route, tenant, scope, ttl } as const;
      if (await idempotency.resolve(key, { response }, lookup)) report.imported++;
      // #endregion
    }
  }
  return report;
}

/**
 * Adapt this to your own keys. Here idempotency:TENANT:USER:KEY holds {} while it runs, and then { status, body }.
 * Give `tenant: false` instead, unless your app sets the `tenant` option.
 */
export function parseOwnKey(name: string, text: string): OldKey {
  const [tenant = '', scope = '', ...key] = name.split(':');
  const { status, body } = JSON.parse(text) as { status?: number; body?: unknown };
  return { key: key.join(':'), tenant, scope, response: status ? { status, body } : undefined };
}

interface NodeIdempotencyRecord {
  response?: { additional: { statusCode: number }; body?: { userId: string } };
}

/**
 * For @node-idempotency/nestjs 1.0.4, whose keys are node-idempotency:METHOD:URL:KEY. Import one URL at a time, with a
 * prefix such as 'node-idempotency:POST:/orders:'. If clients read its Idempotent-Replayed header, set `replayHeader`.
 *
 * Its records do not name the user, so this finds the owner in the response. Use `scope: false` only for a public
 * route, since anyone who sends the key would get the response.
 */
export function parseNodeIdempotency(key: string, text: string): OldKey {
  const { additional, body } = (JSON.parse(text) as NodeIdempotencyRecord).response ?? {};
  if (!additional || !body) return { key, tenant: false, scope: false };
  const response = { status: additional.statusCode, body };
  return { key, tenant: false, scope: body.userId, response };
}
