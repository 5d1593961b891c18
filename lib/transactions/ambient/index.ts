import { types } from 'node:util';
import { Enclosure, type Verdict } from '../../engine/enclosure.js';
import type { AmbientConnection } from './connection.js';
import { nestjsCls } from './nestjs-cls.js';
import { findTypeOrmTransactional, typeOrmTransactional } from './typeorm-transactional.js';
import { hasEnded, scopeOf } from './watch.js';

const LIBRARIES = [nestjsCls, typeOrmTransactional];

/** The connections of one app whose libraries keep the open transaction in async context. */
export class AmbientTransactions {
  private readonly known = new WeakMap<object, AmbientConnection>();
  private provided: object[] = [];
  private isLoaded = findTypeOrmTransactional();

  get isInUse(): boolean {
    return this.isLoaded || this.provided.length > 0;
  }

  findAmong(providers: unknown[]): void {
    this.isLoaded ||= findTypeOrmTransactional();
    // A proxy may throw at any question, as those of nestjs-cls do outside a request.
    this.provided = providers.filter(
      (each): each is object =>
        typeof each === 'object' && each !== null && !types.isProxy(each) && !!this.adopt(each),
    );
  }

  connections(): AmbientConnection[] {
    if (!this.isInUse) return [];
    const registered = LIBRARIES.flatMap((library) => library.registered?.() ?? []);
    return [...new Set([...this.provided, ...registered])].flatMap(
      (each) => this.adopt(each) ?? [],
    );
  }

  /** The transactions that the caller is in, one for each connection, the innermost first. */
  open(): unknown[] {
    const orderOf = (tx: unknown): number => scopeOf(tx)?.order ?? 0;
    const found = this.connections().map((connection) => connection.current());
    return [...new Set(found)]
      .filter((tx) => tx && !hasEnded(tx))
      .sort((a, b) => orderOf(b) - orderOf(a));
  }

  private adopt(provider: object): AmbientConnection | undefined {
    const connection =
      this.known.get(provider) ?? LIBRARIES.map((library) => library.adopt(provider)).find(Boolean);
    if (connection) this.known.set(provider, connection);
    return connection;
  }
}

/** Ends once all have ended. If they disagree, part of the work may stand, so nobody knows. */
export function allOf(enclosures: Enclosure[]): Enclosure {
  const whole = new Enclosure();
  const verdicts: Verdict[] = [];
  const open = enclosures.filter((enclosure) =>
    enclosure.onEnd(async (verdict): Promise<boolean> => {
      if (verdicts.push(verdict) < open.length) return true;
      return whole.end(verdicts.every((each) => each === verdict) ? verdict : 'unknown');
    }),
  );
  return whole;
}
