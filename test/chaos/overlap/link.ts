import { startProxy, type Proxy } from '../../support/servers/proxy.js';
import { now } from '../history.js';
import { RELEASES } from './settings.js';

const TICK = 5;
/** Milliseconds of unused bandwidth that can be saved up, which makes up for a late timer. */
const BURST = 100;

/** The way from the apps to the store: a proxy for each, and one queue that they share, as a slow server has. */
export class Link {
  /** How many bytes have reached the store. */
  bytes = 0;
  private bytesPerSecond = Infinity;
  private isFrozen = false;
  private readonly queue: { bytes: number; forward: () => void }[] = [];
  /** When the store is done with what it has been given. */
  private busyUntil = 0;
  private readonly timer = setInterval(() => this.flush(), TICK);

  private constructor(readonly proxies: Proxy[]) {
    for (const proxy of proxies) {
      proxy.delay = (bytes, forward) => {
        this.queue.push({ bytes, forward });
        this.flush();
      };
    }
  }

  static async open(port: number): Promise<Link> {
    return new Link(await Promise.all(RELEASES.map(() => startProxy(port))));
  }

  async throttled<T>(bytesPerSecond: number, action: () => Promise<T>): Promise<T> {
    [this.bytesPerSecond, this.busyUntil] = [bytesPerSecond, now()];
    return action().finally(() => ([this.bytesPerSecond, this.busyUntil] = [Infinity, 0]));
  }

  async frozen(action: () => Promise<unknown>): Promise<void> {
    this.isFrozen = true;
    await action().finally(() => (this.isFrozen = false));
  }

  close(): void {
    clearInterval(this.timer);
    for (const proxy of this.proxies) proxy.close();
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
