import type { Claim, ClaimResult, CommitStatus, StoreEntry } from '../../engine/store.js';
import type { BatchOperation } from '../batcher.js';
import type { BatchPlans } from './batch-plans.js';
import type { Connection } from './connection.js';
import type { Statements } from './sql.js';
import { isAboutOneKey } from './sql-state.js';

/** Every column is text, which reads the same under a pool's own type parsers and in binary mode. */
export interface Row {
  readonly state: ClaimResult['state'] | 'taken over' | 'large table';
  readonly fingerprint: string;
  /** Base64. */
  readonly record: string;
}

export interface KeyClaim {
  readonly key: string;
  readonly claim: Claim;
}

export interface Completion extends KeyClaim {
  readonly record: Buffer;
  /** A transaction has written this claim's row, and may still hold it. */
  readonly mayBeLocked: boolean;
}

const isGeneral = (error: unknown): boolean => !isAboutOneKey(error);

/** A batch wins new keys and reads completed ones. Any other key takes a statement of its own. */
export function claiming(
  connection: Connection,
  plans: BatchPlans,
  sql: Statements,
): BatchOperation<KeyClaim, ClaimResult> {
  return {
    isGeneral,
    async together(items): Promise<(ClaimResult | undefined)[]> {
      const values = items.map(({ key, claim }) => [
        key,
        claim.token,
        claim.fingerprint,
        claim.lease,
        claim.ttl,
      ]);
      const isAlone = values.length === 1;
      const result = await (isAlone
        ? connection.queryPrepared(sql.claimOne, values.flat())
        : plans.query(sql.claimMany, [...columnsOf(values), sql.tableNames[0]]));
      const rows = result.rows as (Row & { key: string; token: string })[];
      if (!isAlone) plans.noteTableSize(rows.some(({ state }) => state === 'large table'));
      const found = new Map(rows.map((row) => [row.key, row]));
      return items.map(({ key, claim }) => {
        const row = found.get(key);
        // The batch may hold one key twice.
        return row && (row.state === 'completed' || row.token === claim.token)
          ? claimResultOf(row)
          : undefined;
      });
    },
    async alone({
      key,
      claim: { token, fingerprint, lease, ttl, mayTakeOver },
    }): Promise<ClaimResult> {
      for (;;) {
        const parameters = [key, token, fingerprint, lease, ttl, mayTakeOver];
        const [row] = (await connection.query(sql.claim, parameters)).rows as Row[];
        if (row) return claimResultOf(row);
      }
    },
  };
}

/** A batch completes the keys that are still their claims', and that nothing has locked. */
export function completing(
  connection: Connection,
  plans: BatchPlans,
  sql: Statements,
): BatchOperation<Completion, boolean> {
  return {
    isGeneral,
    async together(items): Promise<(true | undefined)[]> {
      const values = items.map(({ key, claim, record }) => [key, claim.token, claim.ttl, record]);
      if (values.length === 1 && !items[0]?.mayBeLocked) {
        return [
          (await connection.queryPrepared(sql.completeOne, values.flat())).rowCount === 1 ||
            undefined,
        ];
      }
      const { rows } = await plans.query(sql.completeMany, columnsOf(values));
      const done = new Set(
        (rows as { position: string }[]).map(({ position }) => Number(position)),
      );
      return items.map((_, index) => done.has(index + 1) || undefined);
    },
    async alone({
      key,
      claim: { token, fingerprint, ttl },
      record,
      mayBeLocked,
    }): Promise<boolean> {
      const parameters = [key, token, fingerprint, ttl, record, mayBeLocked];
      return (await connection.query(sql.complete, parameters)).rowCount === 1;
    },
  };
}

/** A long transaction may hold thousands of keys, each of which is asked after until it ends. */
export function askingFates(
  connection: Connection,
  sql: Statements,
): BatchOperation<KeyClaim, CommitStatus> {
  const together = async (items: KeyClaim[]): Promise<CommitStatus[]> => {
    const { rows } = await connection.query(
      sql.fates,
      columnsOf(items.map(({ key, claim }) => [key, claim.token])),
    );
    return (rows as { fate: CommitStatus }[]).map(({ fate }) => fate);
  };
  return {
    isGeneral,
    together,
    alone: async (item) => (await together([item]))[0] as CommitStatus,
  };
}

export function entryOf({ state, fingerprint, record }: Row): StoreEntry {
  return state === 'completed'
    ? { state, fingerprint, record: Buffer.from(record, 'base64') }
    : { state: state as 'running' | 'abandoned', fingerprint };
}

function claimResultOf(row: Row): ClaimResult {
  const isWon = row.state === 'acquired' || row.state === 'taken over';
  return isWon ? { state: 'acquired', takeover: row.state === 'taken over' } : entryOf(row);
}

function columnsOf(rows: unknown[][]): unknown[][] {
  return (rows[0] ?? []).map((_, column) => rows.map((row) => row[column]));
}
