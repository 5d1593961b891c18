import { startProxy, type Proxy } from '../support/servers/proxy.js';
import { now } from './history.js';

const TICK = 5;
/** Milliseconds of unused bandwidth that can be saved up, which makes up for a late timer. */
const BURST = 100;

/** One pool's way to the server. */
export interface Link {
  instance: number;
  pool: 'store' | 'app';
  proxy: Proxy;
}

/** Picks messages to lose, each with its connection. A reply is judged by its request. */
export interface Loss {
  of: 'request' | 'reply';
  when(request: Buffer, link: Link): boolean;
}

/** A proxy for each pool of each instance, and one queue that they share, as a slow server has. */
export class Network {
  /** How many bytes have reached the server. */
  bytes = 0;
  bytesPerSecond = Infinity;
  private isFrozen = false;
  private readonly losses = new Map<Loss, number>();
  private readonly queue: { bytes: number; forward: () => void }[] = [];
  /** When the server is done with what it has been given. */
  private busyUntil = 0;
  private readonly timer = setInterval(() => this.flush(), TICK);
  private readonly links: Link[] = [];

  constructor(private readonly serverUrl: string) {}

  /** Returns the URL that leads through the new link. */
  async addLink(instance: number, pool: Link['pool']): Promise<string> {
    const url = new URL(this.serverUrl);
    const proxy = await startProxy(Number(url.port));
    const link = { instance, pool, proxy };
    this.links.push(link);
    proxy.dropsRequest = (request) => this.isLost('request', request, link);
    proxy.dropsReply = (request) => this.isLost('reply', request, link);
    proxy.delay = (bytes, forward) => {
      this.queue.push({ bytes, forward });
      this.flush();
    };
    return Object.assign(url, { port: proxy.port }).href;
  }

  /** Loses messages until `action` is over. That is given a way to count them. */
  async lose(loss: Loss, action: (count: () => number) => Promise<unknown>): Promise<void> {
    this.losses.set(loss, 0);
    await action(() => this.losses.get(loss)!).finally(() => this.losses.delete(loss));
  }

  /** Cuts the connections of one pool or both, and says how many there were. */
  cut(pool?: Link['pool']): number {
    const links = this.links.filter((link) => !pool || link.pool === pool);
    return links.reduce((count, { proxy }) => count + proxy.cut(), 0);
  }

  setFrozen(isFrozen: boolean): void {
    this.isFrozen = isFrozen;
  }

  close(): void {
    clearInterval(this.timer);
    for (const { proxy } of this.links) proxy.close();
  }

  private isLost(of: Loss['of'], request: Buffer, link: Link): boolean {
    const hits = [...this.losses].filter(([loss]) => loss.of === of && loss.when(request, link));
    for (const [loss, count] of hits) this.losses.set(loss, count + 1);
    return hits.length > 0;
  }

  private flush(): void {
    while (this.queue.length > 0 && !this.isFrozen && this.busyUntil <= now()) {
      const { bytes, forward } = this.queue.shift()!;
      this.busyUntil =
        Math.max(this.busyUntil, now() - BURST) + (bytes / this.bytesPerSecond) * 1000;
      this.bytes += bytes;
      forward();
    }
  }
}
