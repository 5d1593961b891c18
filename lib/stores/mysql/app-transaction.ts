import { succeeds } from '../../callbacks.js';
import { newToken, type Claim } from '../../engine/store.js';
import { misuse } from '../../errors.js';
import { notATransaction } from '../../transactions/adapters/adapter.js';
import { executeIn, hasRow, writeRecordIn } from '../../transactions/adapters/index.js';
import { Statement } from '../../transactions/statement.js';
import {
  AUTOCOMMIT,
  ERRNO,
  hasErrno,
  IN_TRANSACTION,
  untraced,
  type MysqlStoreConnection,
} from './connection.js';
import { encode, microseconds, NOW, text } from './literals.js';

export interface TransactionWrite {
  readonly key: string;
  readonly claim: Claim;
  readonly record: Buffer;
  /** Whether the key must be the claim's. Otherwise it must not be completed. */
  readonly isClaimed: boolean;
}

/** A string is the store's own SQL. Bytes and numbers are values, which the library binds. */
export type SqlPiece = string | Buffer | number;

/** It sorts after every character that a key may have, and so appears only in a spacer. */
const HIGHEST = '\x7f';
export const IS_SPACER = `LOCATE(${text(HIGHEST)}, id) > 0`;

/** Tells one server from every other. */
const SERVER = `HEX(CONCAT_WS('/', @@hostname, @@port, @@datadir, @@server_id))`;

/** Only MySQL and MariaDB run what is in the comments, so the first query does no harm in another database. */
export async function canJoin(
  connection: MysqlStoreConnection,
  table: string,
  tx: unknown,
  hasClaim: boolean,
): Promise<boolean> {
  const server = String((await connection.read(`SELECT ${SERVER}`))[0]?.[0]);
  // With this setting an old snapshot may not write the claim's row, and nothing tells a snapshot's age.
  const seesClaim = hasClaim ? '/*M!110402 AND NOT @@innodb_snapshot_isolation */' : '';
  const query = sql`
    SELECT 1 AS found FROM (SELECT 1 AS one) AS one
    WHERE 1 = 0 /*! OR ${SERVER} = '${server}' AND @@autocommit */ ${seesClaim}`;
  if (!hasRow(await executeIn(tx, query))) return false;
  // Fails for a user who may not write there, or a read-only transaction. Here a failure leaves it open.
  return succeeds(executeIn(tx, sql`UPDATE ${table} SET witness = witness WHERE FALSE LIMIT 1`));
}

export async function requireTransaction(tx: unknown): Promise<void> {
  await requireOpen(tx, await executeIn(tx, sql`DO 0`));
}

/**
 * A deadlock in any of the app's statements ends its transaction, and what comes next commits by itself. So
 * the row is first marked with a witness, which is harmless if it commits. Then the transaction is checked,
 * and the rows and the record are written only if the witness is still there, as after a rollback it is not.
 */
export async function recordIn(
  tx: unknown,
  table: string,
  result: TransactionWrite,
  insertRows: (guard: SqlPiece[]) => Promise<void>,
): Promise<boolean> {
  const witness = encode(newToken());
  try {
    await requireOpen(tx, await executeIn(tx, setWitness(table, result.key, witness)));
    await insertRows(requireWitness(table, result.key, witness));
    const write = (record: Buffer): Statement => writeRecord(table, { ...result, record }, witness);
    // Checked again, since a rollback takes away a row that the first statement inserted, and the write then finds none.
    await requireOpen(tx, await untraced(() => writeRecordIn(tx, [result.record], write)));
    return true;
  } catch (error) {
    const isRefused = hasErrno(error, ERRNO.outOfRange, ERRNO.rowTooNew);
    // Most errors leave the transaction open, and an app that caught one could commit with no record.
    // A deadlock has ended it, and the app may be watching for that error, to try again.
    if (isRefused || (await succeeds(requireTransaction(tx)))) await abort(tx);
    if (isRefused) return false;
    throw error;
  }
}

/** Ends the connection. After a mere ROLLBACK, the work's next write would commit by itself. */
export async function abort(tx: unknown): Promise<void> {
  // A mysql2 connection that is in no pool reports its end as an event, which would end the process with no listener.
  (tx as Partial<NodeJS.EventEmitter>).once?.('error', () => undefined);
  await executeIn(tx, sql`KILL CONNECTION_ID()`).catch(() => undefined);
}

/**
 * Locks the key's row, where an UPDATE of a missing row would lock a gap. The rows that it inserts have
 * already expired. With `INTO`, Sequelize would hide the server's flags.
 */
function setWitness(table: string, key: string, witness: Buffer): Statement {
  return sql`
    INSERT ${table} (id, token, fingerprint, takeover, lease_end, expires_at, witness)
    VALUES (${spacerBefore(key)}, x'', x'', 0, ${NOW}, ${NOW}, NULL), (${encode(key)}, x'', x'', 0, ${NOW}, ${NOW}, ${witness})
    ON DUPLICATE KEY UPDATE witness = ${witness}`;
}

/**
 * When InnoDB splits a page, a lock on a row may spread to the gap before that row. Under REPEATABLE READ
 * it would then hold up claims of other keys until the transaction ends. So the transaction first inserts
 * a spacer: an expired row that is so close before the key that no other key fits between the two.
 * Its own lock stays implicit, and so cannot spread, as long as no locking read passes over it.
 * Each spacer is new, since an insert that met an older one would lock that, and the gap before it.
 */
function spacerBefore(key: string): Buffer {
  const lower = String.fromCharCode(key.charCodeAt(key.length - 1) - 1);
  return encode(`${key.slice(0, -1)}${lower}${HIGHEST}${newToken()}`);
}

/**
 * Not every library gives a result back, so a refusal is an overflow, which is an error in every SQL mode:
 * `~0` is the largest integer. That assignment is the first, and so sees the row as it was.
 */
function writeRecord(table: string, result: TransactionWrite, witness: Buffer): Statement {
  const { key, claim, record, isClaimed } = result;
  const token = encode(claim.token);
  const isFree = `(record IS NULL OR expires_at <= ${NOW})`;
  return sql`
    UPDATE ${table}
    SET takeover = (~0 + (NOT (witness <=> ${witness} AND IF(${String(isClaimed)}, token = ${token}, ${isFree})))) = 0,
      token = ${token}, fingerprint = ${encode(claim.fingerprint)}, witness = NULL, record = ${record},
      expires_at = ${NOW} + INTERVAL ${microseconds(claim.ttl)} MICROSECOND
    WHERE id = ${encode(key)}`;
}

/** An expression that is true, or else overflows as in `writeRecord`. */
function requireWitness(table: string, key: string, witness: Buffer): SqlPiece[] {
  const select = `SELECT 1 FROM ${table} FORCE INDEX (PRIMARY)`;
  return [`~0 + (NOT EXISTS (${select} WHERE id = `, encode(key), ' AND witness = ', witness, '))'];
}

/** `answer` is what the library gave for the last statement. */
async function requireOpen(tx: unknown, answer: unknown): Promise<void> {
  const [header] = [answer].flat() as ({ serverStatus?: number } | undefined)[];
  const status = header?.serverStatus ?? (await askStatus(tx));
  if (!(status & AUTOCOMMIT)) {
    // A new transaction would begin unseen after a deadlock, and record the work that was rolled back.
    throw misuse(
      'The result cannot be saved in this transaction, because its connection has autocommit off. ' +
        'Use a connection with autocommit on, and begin the transaction with START TRANSACTION.',
    );
  }
  if (!(status & IN_TRANSACTION)) throw notATransaction();
}

/** For a library that hides the flags, as Prisma does. MySQL has no variable for an open transaction. */
async function askStatus(tx: unknown): Promise<number> {
  const failsWith = (errno: readonly number[], statement: Statement): Promise<boolean> =>
    executeIn(tx, statement).then(
      () => false,
      (error: unknown) => {
        if (hasErrno(error, errno)) return true;
        throw error;
      },
    );
  if (await failsWith(ERRNO.outOfRange, sql`SELECT ~0 + (NOT @@autocommit)`)) return 0;
  const isOpen = await failsWith(ERRNO.insideTransaction, sql`SET TRANSACTION READ WRITE`);
  return AUTOCOMMIT | (isOpen ? IN_TRANSACTION : 0);
}

export function sql(texts: TemplateStringsArray, ...inserts: (SqlPiece | SqlPiece[])[]): Statement {
  const pieces = inserts.flatMap((insert, index) => [insert, texts[index + 1] ?? ''].flat());
  const parts = [texts[0]?.trimStart() ?? ''];
  for (const piece of pieces) parts.push(typeof piece === 'string' ? `${parts.pop()}${piece}` : '');
  const values = pieces.filter((piece) => typeof piece !== 'string');
  return new Statement(parts, values, () => '?');
}
