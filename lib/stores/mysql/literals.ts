// Values are written in hexadecimal, which no character set, SQL mode or `queryFormat` can read in another way.

/** The server's clock, whatever the session's time zone. It stands still for one statement. */
export const NOW = 'UTC_TIMESTAMP(6)';

/** Only MariaDB reads this. Its safe-update mode takes a one-row subquery, or WHERE FALSE, for a table scan. */
export const NO_SAFE_UPDATES = '/*M! SET STATEMENT sql_safe_updates = 0 FOR */';

/** The width of the columns for keys, tokens and fingerprints. */
export const MAX_TEXT_BYTES = 255;

/** A hundred years, so that the sum of two still fits a DATETIME. */
const MAX_MILLISECONDS = 100 * 365 * 24 * 60 * 60 * 1000;

export function bytes(value: Buffer): string {
  return `x'${value.toString('hex')}'`;
}

export function text(value: string): string {
  return bytes(encode(value));
}

/** An expression that has another value for each row of a batch. The keys must differ. */
export function caseByKey<Item extends { key: string }>(
  items: Item[],
  toValue: (item: Item) => string,
): string {
  return `CASE id ${items.map((item) => `WHEN ${text(item.key)} THEN ${toValue(item)}`).join(' ')} END`;
}

export function keyList(items: { key: string }[]): string {
  return `(${items.map(({ key }) => text(key)).join(', ')})`;
}

export function later(milliseconds: number): string {
  return `${NOW} + INTERVAL ${microseconds(milliseconds)} MICROSECOND`;
}

export function microseconds(milliseconds: number): number {
  return Math.round(Math.min(milliseconds, MAX_MILLISECONDS) * 1000);
}

/** Outside strict mode the server would cut a longer text short, and two keys could become one. */
export function encode(value: string): Buffer {
  const encoded = Buffer.from(value);
  if (encoded.length <= MAX_TEXT_BYTES) return encoded;
  throw new RangeError(
    `MysqlStore takes keys and fingerprints of up to ${MAX_TEXT_BYTES} bytes. ` +
      'Shorten the text, or go through IdempotencyService, which shortens long keys.',
  );
}

export function quote(identifier: string): string {
  return `\`${identifier.replaceAll('`', '``')}\``;
}
