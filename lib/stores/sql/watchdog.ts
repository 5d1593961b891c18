import type { Socket } from 'node:net';
import { startTimer, withTimeout } from '../../time.js';

/** One connection of a driver. */
export interface Wire {
  /** A function, since TLS puts another socket in its place. */
  socket(): Socket;
  /** The session's id, as the handshake gave it. A pooler makes one up. */
  id(): number;
  /** Whether it is being opened, or a statement has no answer yet. */
  isWaiting(): boolean;
  select<Row>(sql: string): Promise<Row[]>;
  /** Says goodbye if it can, since a server logs a connection that just ends. */
  end(): void;
}

/** A session as the server sees it. The ages are in milliseconds. */
export interface Session {
  readonly id: number;
  readonly isWorking: boolean;
  readonly statementAge: number;
  readonly transactionAge: number;
}

/** What the watchdog needs of a kind of database. */
export interface Dialect {
  /** Selects the `session`'s id, and text for the `server` that no other has, nor this one after a restart. */
  readonly identity: string;
  /** The sessions of the same user, except the one that asks. */
  listSessions(wire: Wire): Promise<Session[]>;
  endSession(id: number): string;
}

interface Identity {
  readonly server: string;
  readonly isBehindPooler: boolean;
}

interface Watched {
  readonly wire: Wire;
  identity?: Identity;
  isRetired?: boolean;
  /** When it was last taken from its pool, and how many bytes it had sent by then. */
  takenAt: number;
  sentBefore: number;
  wait?: Wait;
}

/** A time in which a waiting connection has moved no byte. */
interface Wait {
  readonly bytes: number;
  /** When the server first said what it is working on. By then it had this statement, if that ever arrived. */
  askedAt?: number;
  /** When the server was last working on it. */
  aliveAt?: number;
  /** How many times in a row it has not been working on it. */
  misses: number;
}

const TICK = 1000;
const ASK_LIMIT = 3000;
/** So that a long statement does not cost a new connection at every tick. */
const SLOW_PAUSE = 3000;
/** One miss is not enough, since the statement or its answer may be on its way. */
const MISSES = 2;
/** A large statement may take a while to arrive, and gets one more tick for each so many bytes. */
const BYTES_PER_TICK = 256 * 1024;
/** So that a NAT or a load balancer does not forget an idle connection. */
const KEEP_ALIVE = 10_000;

/**
 * Closes connections that have fallen silent, as they do when a host fails over without a reset. A timeout
 * would also end slow statements, and pile more on a busy server. So when a connection has waited for a
 * tick, the watchdog asks the server on a new one whether it is working on that statement.
 */
export class Watchdog {
  /** Called when connections have fallen silent, or new ones lead to another server. */
  readonly onFailover = new Set<() => void>();
  private server?: string;
  private readonly watched = new Map<object, Watched>();
  private isTicking = false;

  constructor(
    private readonly dialect: Dialect,
    private readonly connect: () => Promise<Wire>,
  ) {}

  watch(client: object, wire: Wire): void {
    this.watched.set(client, { wire, takenAt: performance.now(), sentBefore: 0 });
    if (!this.isTicking) this.scheduleTick();
  }

  /** Takes a client that is not retired. `discard` gives one back to its pool as broken. */
  async take<Client extends object>(
    borrow: () => Promise<Client>,
    discard: (client: Client) => void,
  ): Promise<Client> {
    for (;;) {
      const client = await borrow();
      const watched = this.watched.get(client);
      if (!watched) return client;
      const { wire } = watched;
      let isUsable = false;
      try {
        watched.takenAt = performance.now();
        watched.sentBefore = wire.socket().bytesWritten;
        watched.identity ??= await this.identify(wire);
        isUsable = !watched.isRetired;
        if (isUsable) return client;
      } finally {
        if (!isUsable) {
          discard(client);
          wire.socket().destroy();
        }
      }
    }
  }

  /** Hands out none of the open connections again. Those that are in use may finish. */
  retireAll(): void {
    for (const watched of this.watched.values()) watched.isRetired = !!watched.identity;
  }

  /** A silent connection never hears the end of its pool, and must not keep the process alive. */
  unrefAll(): void {
    for (const { wire } of this.watched.values()) wire.socket().unref();
  }

  private scheduleTick(): void {
    this.isTicking = this.watched.size > 0;
    if (this.isTicking) startTimer(TICK, () => void this.tick()).unref();
  }

  private async tick(): Promise<void> {
    for (const [client, { wire }] of this.watched) {
      if (wire.socket().destroyed) this.watched.delete(client);
    }
    const suspects = [...this.watched.values()].filter(hasStoodStill);
    // With no answer on a new connection either, the server is away, and nothing can be said yet.
    if (suspects.some(isDue)) await this.askAbout(suspects).catch(() => undefined);
    this.scheduleTick();
  }

  /** On a new connection each time, so that in a pooler the question queues behind the statements. */
  private async askAbout(suspects: Watched[]): Promise<void> {
    const spare = await this.connect();
    spare.socket().unref();
    const asked = this.closeSilent(suspects, spare);
    await withTimeout(asked, ASK_LIMIT, silence, { holdProcess: false }).finally(() => spare.end());
  }

  private async closeSilent(suspects: Watched[], spare: Wire): Promise<void> {
    const { server, isBehindPooler } = await this.identify(spare);
    const askedAt = performance.now();
    const working = (await this.dialect.listSessions(spare)).filter((each) => each.isWorking);

    const orphans: number[] = [];
    for (const suspect of suspects.filter(hasStoodStill)) {
      const { wire, identity, sentBefore } = suspect;
      const wait = suspect.wait as Wait;
      const id = identity?.server === server && !identity.isBehindPooler ? wire.id() : undefined;
      const isAlive = working.some((session) =>
        (identity?.isBehindPooler ?? isBehindPooler)
          ? mayRun(session, suspect, askedAt)
          : session.id === id,
      );
      wait.askedAt ??= performance.now();
      wait.misses = isAlive ? 0 : wait.misses + 1;
      if (isAlive) wait.aliveAt = askedAt;
      const sent = wire.socket().bytesWritten - sentBefore;
      if (wait.misses < MISSES + Math.floor(sent / BYTES_PER_TICK)) continue;

      wire.socket().destroy(silence());
      if (!identity) continue;
      // The others have most likely gone the same way.
      this.retireAll();
      this.onFailover.forEach((listener) => listener());
      if (id !== undefined) orphans.push(id);
    }
    // If only the network has failed, the server would keep these sessions and their locks for hours.
    for (const id of orphans) {
      await spare.select(this.dialect.endSession(id)).catch(() => undefined);
    }
  }

  private async identify(wire: Wire): Promise<Identity> {
    const [row] = await wire.select<{ server: unknown; session: unknown }>(this.dialect.identity);
    wire.socket().setKeepAlive(true, KEEP_ALIVE);
    const server = String(row?.server);
    if ((this.server ?? server) !== server) this.onFailover.forEach((listener) => listener());
    this.server = server;
    return { server, isBehindPooler: Number(row?.session) !== wire.id() };
  }
}

/** Whether it has been waiting, with no byte moved, since the last time that this was asked. */
function hasStoodStill(watched: Watched): boolean {
  const { wire, wait } = watched;
  const bytes = wire.socket().bytesRead + wire.socket().bytesWritten;
  const isWaiting = wire.isWaiting();
  if (isWaiting && wait?.bytes === bytes) return true;
  watched.wait = isWaiting ? { bytes, misses: 0 } : undefined;
  return false;
}

function isDue({ wait }: Watched): boolean {
  return performance.now() - (wait?.aliveAt ?? -Infinity) > SLOW_PAUSE;
}

/** A pooler hides whose session is whose. So any that began at the right time counts. */
function mayRun(session: Session, { takenAt, wait }: Watched, askedAt: number): boolean {
  return (
    session.statementAge <= performance.now() - takenAt &&
    session.transactionAge >= askedAt - (wait?.askedAt ?? -Infinity)
  );
}

function silence(): Error {
  return new Error(
    'The database has stopped answering on this connection, as it may in a failover. ' +
      'The store opens new connections by itself, so try again.',
  );
}
