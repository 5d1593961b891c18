interface Consumer {
  disconnect(): Promise<void>;
}

export interface KafkaSession {
  getConsumer?(): Consumer | undefined;
  getHeartbeat?(): (() => Promise<void>) | undefined;
}

export interface Heartbeats {
  /** Whether the group or the app waits for this consumer to let go of its message. */
  isWanted(): boolean;
  stop(): void;
}

/** kafkajs sends only those that are due by its own `heartbeatInterval`. */
const INTERVAL = 250;

const closing = new WeakMap<Consumer, boolean>();

/** kafkajs sends no heartbeat during a message, and the group drops a consumer that stays silent. */
export function heartbeatsOf(session: KafkaSession): Heartbeats {
  const [consumer, heartbeat] = [session.getConsumer?.(), session.getHeartbeat?.()];
  if (consumer) watchDisconnect(consumer);
  let hasFailed = false;
  // A heartbeat fails when the group rebalances, and the group then waits for this consumer.
  const timer = setInterval(() => void heartbeat?.().catch(() => (hasFailed = true)), INTERVAL);
  return {
    isWanted: () => hasFailed || (consumer !== undefined && closing.get(consumer) === true),
    stop: () => clearInterval(timer),
  };
}

/** A microservice disconnects before any shutdown hook runs, and kafkajs then waits for the message. */
function watchDisconnect(consumer: Consumer): void {
  if (closing.has(consumer)) return;
  closing.set(consumer, false);
  const disconnect = consumer.disconnect.bind(consumer);
  consumer.disconnect = (): Promise<void> => {
    closing.set(consumer, true);
    return disconnect().finally(() => closing.set(consumer, false));
  };
}
