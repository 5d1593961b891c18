/**
 * Where warnings and errors go. The console, pino and winston all fit. Each warning is logged once. An error that
 * repeats is logged every few seconds, with a count, but a line about a lost message is never left out.
 */
export interface IdempotencyLogger {
  /** Given one line at start-up, which says where results are kept. */
  info?(message: string): unknown;
  warn(message: string): unknown;
  error(message: string): unknown;
}

const QUIET_PERIOD = 10_000;
const MAX_WARNINGS = 1000;

/** A log that neither an outage nor a busy route can flood. */
export class QuietLog {
  private readonly warned = new Set<string>();
  private readonly topics = new Map<string, { quietUntil: number; withheld: number }>();

  constructor(private readonly logger: IdempotencyLogger) {}

  info(message: string): void {
    this.logger.info?.(message);
  }

  readonly warnOnce = (message: string): void => {
    if (this.warned.has(message) || this.warned.size >= MAX_WARNINGS) return;
    this.warned.add(message);
    this.logger.warn(message);
  };

  /** Never withheld, since each line stands for a message that was not handled. */
  loss(message: string): void {
    this.logger.error(oneLine(message));
  }

  /** At most one line per topic and period. The next line counts those that were withheld. */
  error(topic: string, message: string): void {
    const now = performance.now();
    const last = this.topics.get(topic);
    if (last && now < last.quietUntil) {
      last.withheld++;
      return;
    }
    this.topics.set(topic, { quietUntil: now + QUIET_PERIOD, withheld: 0 });
    const line = oneLine(message);
    this.logger.error(
      last?.withheld ? `${line} (and ${last.withheld} more since the last report)` : line,
    );
  }
}

function oneLine(message: string): string {
  return message.replace(/\p{Cc}+/gu, ' ');
}
