import { Agent, request } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { Answer } from '../support/client.js';
import { chance } from '../support/random.js';
import { LOOPBACK } from '../support/servers/process.js';
import { isFinal, now, type Exchange, type Kind, type Operation } from './history.js';
import type { Instances } from './instances.js';
import type { Workload } from './workloads.js';

/** They share their keys and bodies, so only the scope keeps them apart. */
export const USERS = ['user-0', 'user-1', 'user-2'];

/** A client leaves a key that takes longer to retry by itself, and starts the next. */
const ATTENTION = 600;
/** For each client. Without a limit, an outage's refusals would be most of the run. */
const WAITING_KEYS = 8;
const SHARE = { slowKeys: 0.004, doubleClicks: 0.15, lostAnswers: 0.5, hangUps: 0.7 };
/** Of checkouts: the clients that never retry, and those that come back at about the time of the undo. */
const CHECKOUT_SHARE = { neverRetry: 1 / 3, comeLate: 0.25 };
const MAX_TRIES = 60;
/** Milliseconds without a response, after which a client sends another request. */
const PATIENCE = 1000;
/** Far longer than any handler and any pause. */
const HANG_LIMIT = 30_000;

/** Clients that retry and back off, and a record of what they heard. */
export class Traffic {
  readonly operations: Operation[] = [];
  readonly counts = { requests: 0, hangUps: 0, stalledReads: 0 };
  /** While this is false, the steady clients start nothing. */
  isSteady = true;
  isHangingUp = false;
  private readonly waiting = new Set<Promise<unknown>>();
  /** Only with a `timeout` does an agent drop an idle connection before the server does, and so avoid a reset. */
  private readonly agent = new Agent({ keepAlive: true, timeout: HANG_LIMIT });

  constructor(
    private readonly instances: Instances,
    private readonly workload: Pick<
      Workload,
      'clients' | 'pace' | 'rejectShare' | 'hasDefaults' | 'undoAfter'
    >,
    private readonly seed: string,
  ) {}

  /** Resolves when the new key has its answer. Its client stops reading a success for `stall` milliseconds. */
  startKey(kind: Kind = 'key', stall = 0): Promise<unknown> {
    return this.track(this.retry(this.addOperation(kind), stall));
  }

  /** Keeps new keys and repeats coming until `action` is over, and then waits for their answers. */
  async runDuring(action: Promise<unknown>, slowShare = SHARE.slowKeys): Promise<void> {
    const { clients, pace } = this.workload;
    let isOver = false;
    const client = async () => {
      while (!isOver) {
        const mayStart = this.isSteady && this.waiting.size < clients * WAITING_KEYS;
        const visit = mayStart && this.track(this.visit(slowShare));
        await Promise.all([sleep(pace), visit && Promise.race([visit, sleep(ATTENTION)])]);
      }
    };
    await Promise.all([action.finally(() => (isOver = true)), this.eachClient(client)]);
    await Promise.all(this.waiting);
  }

  /** Every key once more, to find a record that the store has lost since. */
  async sendAllAgain(): Promise<void> {
    const queue = this.operations.values();
    await this.eachClient(async () => {
      for (const operation of queue) {
        if (operation.neverRetries || !operation.exchanges.some(isFinal)) continue;
        operation.lastAnswer = await this.retry(operation);
      }
    });
  }

  closeConnections(): void {
    this.agent.destroy();
  }

  /** A new key, perhaps again as if its answer had been lost, and then an earlier key. */
  private async visit(slowShare: number): Promise<void> {
    const number = this.operations.length;
    const draw = (purpose: string) => chance(this.seed, number, purpose);
    const isSlow = !this.workload.hasDefaults && draw('slow') < slowShare;
    const operation = this.addOperation(isSlow ? 'slow' : 'key');
    if (this.workload.undoAfter && draw('never retries') < CHECKOUT_SHARE.neverRetry) {
      operation.neverRetries = true;
      return void (await this.ask(operation, 0));
    }
    await this.retry(operation);
    if (draw('lost') < SHARE.lostAnswers) await this.retry(operation);
    const earlier = this.operations[Math.floor(draw('earlier') * number)];
    if (!earlier.neverRetries) await this.ask(earlier, -1 - number);
  }

  private addOperation(kind: Kind): Operation {
    const number = this.operations.length;
    const id = `${USERS[number % USERS.length]}/${kind}-${Math.floor(number / USERS.length)}`;
    const rejectsAbandoned = chance(this.seed, id, 'route') < this.workload.rejectShare;
    const operation: Operation = { id, rejectsAbandoned, exchanges: [] };
    this.operations.push(operation);
    return operation;
  }

  /** Asks until the key gives a final answer, whatever it has given before. */
  private async retry(operation: Operation, stall = 0): Promise<Exchange | undefined> {
    const sent: Promise<void>[] = [];
    const first = operation.exchanges.length;
    const { undoAfter = 0 } = this.workload;
    const comesLate = chance(this.seed, operation.id, 'late') < CHECKOUT_SHARE.comeLate;
    const leastPause = comesLate ? undoAfter * 1.5 : 0;
    let answer: Exchange | undefined;
    const ask = async () => {
      const exchange = await this.ask(operation, first + sent.length, stall);
      if (isFinal(exchange)) answer = exchange;
    };
    for (let tries = 0; tries < MAX_TRIES && !answer; tries++) {
      const draw = (purpose: string) => chance(this.seed, operation.id, first + tries, purpose);
      const copies = draw('double click') < SHARE.doubleClicks ? 2 : 1;
      for (let copy = 0; copy < copies; copy++) sent.push(ask());
      await Promise.race([Promise.all(sent.slice(-copies)), sleep(PATIENCE)]);
      if (!answer) {
        await sleep(
          Math.max(leastPause, Math.min(200 * 2 ** tries, 2000)) * (0.5 + draw('jitter')),
        );
      }
    }
    await Promise.all(sent);
    return answer;
  }

  /** One request. `number` seeds its choices. */
  private async ask(operation: Operation, number: number, stall = 0): Promise<Exchange> {
    const draw = (purpose: string) => chance(this.seed, operation.id, number, purpose);
    const hangsUp = this.isHangingUp && draw('hangs up') < SHARE.hangUps;
    const limit = hangsUp ? draw('when') * 30 : HANG_LIMIT;
    const [instance, sentAt] = [this.instances.route(draw('instance')), now()];
    this.counts.requests++;

    const ending = await this.post(instance, operation, { number, limit, stall });
    const outcome = ending === 'given up' ? (hangsUp ? 'hung up' : 'hung') : ending;
    if (outcome === 'hung up') this.counts.hangUps++;
    const heard = outcome instanceof Answer ? summarize(outcome) : ({ outcome } as const);
    const exchange = { sentAt, endedAt: now(), instance, ...heard };
    operation.exchanges.push(exchange);
    return exchange;
  }

  /** Not the tests' `send`, whose abort signal and Blob cost too much for a million requests. */
  private post(
    instance: number,
    { id, rejectsAbandoned }: Operation,
    { number, limit, stall }: Record<'number' | 'limit' | 'stall', number>,
  ): Promise<Answer | 'broken' | 'given up'> {
    const [user, key] = id.split('/');
    const outgoing = request({
      host: LOOPBACK,
      port: this.instances.apps[instance].port,
      path: rejectsAbandoned ? '/reject' : '/retry',
      method: 'POST',
      headers: {
        'Idempotency-Key': key,
        'content-type': 'application/json',
        'x-user': user,
        'x-try': number,
      },
      agent: this.agent,
    });
    return new Promise((resolve) => {
      const timer = setTimeout(() => {
        resolve('given up');
        outgoing.destroy();
      }, limit);
      outgoing.on('close', () => clearTimeout(timer)).on('error', () => resolve('broken'));
      outgoing.on('response', (response) => {
        const chunks: Buffer[] = [];
        response
          .on('data', (chunk: Buffer) => chunks.push(chunk))
          .on('error', () => resolve('broken'))
          .on('end', () => resolve(new Answer(response, Buffer.concat(chunks))));
        if (stall > 0 && response.statusCode === 201) {
          this.counts.stalledReads++;
          response.pause();
          setTimeout(() => response.resume(), stall);
        }
      });
      outgoing.end(JSON.stringify({ key }));
    });
  }

  private track(requests: Promise<unknown>): Promise<unknown> {
    this.waiting.add(requests);
    return requests.then(() => this.waiting.delete(requests));
  }

  private eachClient(client: () => Promise<void>): Promise<unknown> {
    return Promise.all(Array.from({ length: this.workload.clients }, client));
  }
}

/** Keeps only the length of any padding, so that the history fits in memory. */
function summarize(answer: Answer): Pick<Exchange, 'outcome' | 'code' | 'body' | 'isReplay'> {
  const outcome = answer.status;
  if (outcome === 410) return { outcome, code: String(answer.json.code) };
  if (outcome === 409 && !answer.headers['retry-after']) return { outcome: 'sold out' };
  if (outcome !== 201) return { outcome };
  const text = answer.text.replace(/  +/, ({ length }) => `${length} spaces`);
  // Copied, because a slice of a string keeps all of it alive.
  return { outcome, body: Buffer.from(text).toString(), isReplay: answer.replayed };
}
