import { randomUUID } from 'node:crypto';
import { succeeds } from '../callbacks.js';
import type { StepOptions } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import { Lease } from '../engine/lease.js';
import { DONE, FAILED } from '../engine/record.js';
import { newClaim } from '../engine/store.js';
import { misuse, refuse } from '../errors.js';
import { readId, type Id } from '../identity/keys.js';
import { tenantPart, type HandlerRules } from '../identity/selectors.js';
import { buildStoreKey, subKeyOf } from '../identity/store-key.js';
import type { AttemptTransaction } from '../transactions/attempt-transaction.js';
import { AttemptFollowUps, type FollowUpParts, type StepRow } from './attempt-follow-ups.js';
import type { OutboxRow } from './outbox.js';

/** No sender will bring its key again, so it need not wait as long as an event does. */
const LONGEST_UNDO_AFTER = 3_600_000;

/** For a call with no key: one with a random key, if its work may use follow-ups. */
export async function buildKeylessCall(
  rules: HandlerRules,
  context?: unknown,
  origin = rules.origin,
): Promise<Call | undefined> {
  if (!rules.needsRandomKey()) return undefined;
  const { settings, given } = rules;
  let tenant: Id | undefined;
  try {
    tenant = readId(await tenantPart(rules, context).select?.());
  } catch {
    // The selector may be written for callers who have signed in. The call runs as any with no key does.
    return undefined;
  }
  const key = randomUUID();
  const undoAfter = Math.min(settings.undoAfter, given.undoAfter ? Infinity : LONGEST_UNDO_AFTER);
  return {
    key,
    storeKey: buildStoreKey({ tenant, key: { text: key } }, origin.process),
    fingerprint: '',
    policy: { ...settings, undoAfter },
    origin,
    tenant: tenant?.text,
    isKeyless: true,
  };
}

/**
 * The follow-ups of a call with no key. Its random key is never claimed, so work that uses none runs as it would
 * in any app. The commit inserts the key's record, as a transactional step does, and so fails once the key is closed.
 */
export class KeylessFollowUps extends AttemptFollowUps {
  private lease?: Lease;
  /** A success was sent before any follow-up was used. */
  private hasAnsweredEarly = false;

  constructor(parts: FollowUpParts, call: Call, transaction: AttemptTransaction) {
    super(parts, { call, claim: newClaim(call) }, transaction);
  }

  /** Has the follow-ups commit with this transaction. */
  async writeIn(tx: unknown, byHand: boolean): Promise<void> {
    if (!byHand && this.thisRun.sent) return;
    const rows = await this.rowsToCommit({ record: DONE, byHand });
    if (this.isUsed) await this.insertIn(tx, this.call, rows);
  }

  /** The same for the row of a transactional step. */
  writeStepIn(tx: unknown, row: OutboxRow): Promise<void> {
    const storeKey = subKeyOf(this.call.storeKey, 'step', row.id);
    return this.insertIn(tx, { ...this.call, storeKey }, [row]);
  }

  /** Ends with work that runs in a transaction. Nothing else would notice if the library's own did not hold the record. */
  async follow<T>(work: Promise<T>): Promise<T> {
    try {
      const results = await work;
      const isSent = this.thisRun.sent !== undefined;
      const mustHaveCommitted = isSent && this.isUsed && this.transaction.isOwn;
      if (mustHaveCommitted && !(await this.hasCommitted().catch(() => true))) {
        throw misuse(
          `The follow-ups of ${this.call.origin.process} were rolled back, although its work has returned. ` +
            'Have transactions.run() reject after a rollback, and leave completeIn() out of transactional work.',
        );
      }
      await this.finish(isSent);
      return results;
    } catch (error) {
      await this.finish(false);
      throw error;
    }
  }

  /** On a completed key, a renewal only says whose record it is. */
  async hasCommitted(): Promise<boolean> {
    return this.isUsed && this.parts.store.renew(this.call, this.held.claim);
  }

  /** Nobody can retry, so any failure is final. Rejects if work that uses follow-ups has succeeded with no commit. */
  async finish(hasSucceeded: boolean): Promise<void> {
    const { call, parts } = this;
    if (this.ending) return;
    const fault = hasSucceeded && this.isUsed && !this.thisRun.sent && this.reportMissingCommit();
    await this.end(hasSucceeded ? 'stands' : 'failed', async () => {
      await this.waitAgain(call.policy.undoAfter);
      // A transaction that has been sent the record may still hold it.
      if (!this.hasUndos || this.thisRun.sent) return;
      await succeeds(parts.store.complete(call, newClaim(call), fault ? DONE : FAILED));
    });
    this.stopRenewing();
    if (fault) throw fault;
  }

  /** For a handler that sends its own response, and may work on after it. A success that was told cannot be undone. */
  async noteResponse(hasSucceeded: boolean): Promise<void> {
    this.hasAnsweredEarly = hasSucceeded && !this.isUsed;
    if (!this.isUsed) return;
    if (!hasSucceeded || this.thisRun.sent) return this.finish(hasSucceeded);
    this.parts.events.misused(
      misuse(
        `${this.call.origin.process} uses undo or afterCommit(), and has sent a success before any commit. Unless it ` +
          'still commits, no follow-up will run. Await attempt.completeIn() and its transaction before you respond.',
      ),
    );
    const row = await this.beginStep('response', {});
    await row?.start().finally(() => this.stopRenewing());
  }

  override async beginStep(step: string, options: StepOptions): Promise<StepRow | undefined> {
    const row = await super.beginStep(step, options);
    if (row && this.hasAnsweredEarly) await this.noteResponse(true);
    return row;
  }

  /** With no claim to show that the work is alive, its rows are kept from falling due. */
  protected override get wait(): number {
    return this.call.policy.undoAfter + this.call.policy.lease;
  }

  protected override async confirmKey(): Promise<boolean> {
    const { call, parts } = this;
    if (!this.lease) parts.shutdown.waitFor(this);
    const renew = async (): Promise<boolean> => {
      if (await this.hasCommitted()) this.stopRenewing();
      else if (!this.ending) await this.waitAgain(this.wait);
      return true;
    };
    const onOverdue = (): void => this.stopRenewing();
    this.lease ??= new Lease(call, parts.events, { since: performance.now(), renew, onOverdue });
    return !(await parts.store.get(call, 'running')) || this.hasCommitted();
  }

  private stopRenewing(): void {
    this.lease?.stop();
    this.parts.shutdown.stopWaitingFor(this);
  }

  private async insertIn(tx: unknown, call: Call, rows: OutboxRow[]): Promise<void> {
    const insert = this.parts.store.prepareInsertIn(call, this.held.claim);
    if (await insert(tx, DONE, rows)) return;
    // An earlier try of its transaction may have committed after all.
    throw (await this.hasCommitted()) ? refuse.outcomeUnknown() : refuse.undone();
  }
}
