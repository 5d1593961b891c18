import { UNKNOWN, type Servers, type Survey } from './survey.js';

/** A proxy may gain a shard, or get back one that it had ejected. */
const VALID_FOR = 60_000;
const RETRY_AFTER = 5000;

/** `until` is when to survey again. */
const NEVER = { mayCombine: false, until: Infinity };

/**
 * Says whether one script call may carry several keys. A proxy sends the call to its first key's
 * shard, where a retry would not find the others. So the answer is no until a survey has found that
 * every key goes to one server.
 */
export class BatchPermit {
  private state: { readonly mayCombine: boolean; readonly until: number };

  constructor(
    private readonly survey: Survey,
    isWanted: boolean,
  ) {
    this.state = isWanted ? { mayCombine: false, until: 0 } : NEVER;
  }

  get isRuledOut(): boolean {
    return this.state === NEVER;
  }

  /** Never waits: a survey that is due runs in the background. */
  mayCombine(): boolean {
    if (performance.now() < this.state.until) return this.state.mayCombine;
    this.renew().catch(() => undefined);
    return false;
  }

  async renew(): Promise<Servers> {
    this.set(false, RETRY_AFTER);
    const servers = await this.survey.servers();
    if (servers.size === 1 && !servers.has(UNKNOWN)) this.set(true, VALID_FOR);
    else this.ruleOut();
    return servers;
  }

  ruleOut(): void {
    this.state = NEVER;
  }

  private set(mayCombine: boolean, duration: number): void {
    if (!this.isRuledOut) this.state = { mayCombine, until: performance.now() + duration };
  }
}
